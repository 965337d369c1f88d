"""The life of a worker. A warm one leaves the template here, and goes on like a cold one."""

from __future__ import annotations

import os
import sys

from .forkserver import ForkServerRuntime
from .ipc import helper_messages, worker_messages
from .ipc.connection import IpcConnection
from .preload.import_tracker import ImportTracker
from .probe.thread import Probe
from .script import ScriptRunner

_boot_module = sys.modules["__main__"]  # its frame is still running when the script replaces it


def main() -> None:
    script = ScriptRunner(sys.argv[1:])
    script.set_argv()
    script.set_sys_path()
    agent = IpcConnection.connect_to_agent()
    order, _ = agent.receive()
    template = None
    if isinstance(order, helper_messages.PreloadRequest):
        template = ForkServerRuntime(script)
        spawn = template.serve(agent, order)
        script = ScriptRunner(spawn.argv[3:])  # after python, -u and boot.py
        script.set_argv()
        os.environ.clear()
        os.environ.update(spawn.env)
        agent = IpcConnection.connect_to_agent()
        order, _ = agent.receive()
    assert isinstance(order, worker_messages.RankAssignment)
    os.environ.update(order.env)
    imports = template.prepare_worker(script) if template else ImportTracker(script)
    probe = Probe(agent, imports, order.measure_busy_share)
    preloaded = template and template.create_finder(imports, probe.exit_for_cold_start)
    imports.install(*([preloaded] if preloaded else []))
    probe.start()
    try:
        script.run()
    except BaseException as error:
        probe.report_script_end(error)
        if not (isinstance(error, SystemExit) and error.code in (None, 0)):
            os.environ[worker_messages.SCRIPT_FAILED_VARIABLE] = "1"
        raise  # the interpreter picks the exit status and runs the exit handlers
    finally:
        if preloaded:  # their exit handlers are registered, whether the script imported them or not
            preloaded.reveal_all()
    probe.report_script_end(SystemExit())
