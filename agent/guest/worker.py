"""The life of a worker. A warm one leaves the template here, and goes on like a cold one."""

from __future__ import annotations

import os
import sys

from . import wire
from .connection import Connection
from .imports import ImportLog
from .probe import Probe
from .script import Script
from .template import Template

_boot_module = sys.modules["__main__"]  # its frame is still running when the script replaces it


def main() -> None:
    script = Script(sys.argv[1:])
    script.set_argv()
    script.set_path()
    agent = Connection.to_agent()
    order, _ = agent.receive()
    template = None
    if isinstance(order, wire.Preload):
        template = Template(script)
        spawn = template.serve(agent, order)
        script = Script(spawn.argv[3:])  # after python, -u and boot.py
        script.set_argv()
        os.environ.clear()
        os.environ.update(spawn.env)
        agent = Connection.to_agent()
        order, _ = agent.receive()
    assert isinstance(order, wire.Assign)
    os.environ.update(order.env)
    imports = template.prepare_worker(script) if template else ImportLog(script)
    probe = Probe(agent, imports, order.paces)
    preloaded = template and template.finder(imports, probe.end_for_a_cold_start)
    imports.install(*([preloaded] if preloaded else []))
    probe.start()
    try:
        script.run()
    except BaseException as error:
        probe.report_end(error)
        if not (isinstance(error, SystemExit) and error.code in (None, 0)):
            os.environ[wire.SCRIPT_FAILED_VARIABLE] = "1"
        raise  # the interpreter picks the exit status and runs the exit handlers
    finally:
        if preloaded:  # their exit handlers are registered, whether the script imported them or not
            preloaded.reveal_all()
    probe.report_end(SystemExit())
