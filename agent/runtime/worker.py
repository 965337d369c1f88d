"""The main function of a worker: gets its rank, starts the probe, and runs the script.

The fork server starts here too. A warm worker returns from `ForkServerRuntime.serve`, and from
there on runs the same code as a cold one.
"""

from __future__ import annotations

import os
import sys

from . import permissions
from .forkserver import ForkServerRuntime
from .framework_hook import FrameworkHook
from .ipc import helper_messages, worker_messages
from .ipc.connection import IpcConnection
from .ipc.profile import ProfileSettings
from .preload.import_tracker import ImportTracker
from .probe.thread import Probe
from .script import ScriptRunner

# Keeps `boot.py` alive: its frame is still running when the script replaces it as `__main__`.
_boot_module = sys.modules["__main__"]


def main() -> None:
    script = ScriptRunner(sys.argv[1:])
    script.set_argv()
    script.set_sys_path()
    agent = IpcConnection.connect_to_agent()
    message, _ = agent.receive()
    framework_hook = FrameworkHook(ProfileSettings.from_environment())
    framework_hook.install()
    fork_server = None
    if isinstance(message, helper_messages.PreloadRequest):
        fork_server = ForkServerRuntime(script)
        spawn = fork_server.serve(agent, message)
        script = ScriptRunner(spawn.argv[3:])  # after python, -u and boot.py
        script.set_argv()
        os.environ.clear()
        os.environ.update(spawn.env)
        agent = IpcConnection.connect_to_agent()
        message, _ = agent.receive()
    assert isinstance(message, worker_messages.RankAssignment)
    os.environ.update(message.env)
    permissions.allow_tracing_of_forks_by(permissions.peer_pid(agent.socket))
    import_tracker = fork_server.prepare_worker(script) if fork_server else ImportTracker(script)
    probe = Probe(agent, import_tracker, message.measure_busy_share)
    finder = None
    if fork_server:
        finder = fork_server.create_finder(import_tracker, probe.exit_for_cold_start)
    import_tracker.install(preloaded_finder=finder)
    probe.start()
    framework_hook.report_to(probe.report_missing_callback)
    try:
        script.run()
    except BaseException as error:
        probe.report_script_end(error)
        if not (isinstance(error, SystemExit) and error.code in (None, 0)):
            os.environ[worker_messages.SCRIPT_FAILED_VARIABLE] = "1"
        raise  # the interpreter sets the exit status and runs the exit handlers
    finally:
        # The exit handlers of preloaded modules run even if the script never imported them, and
        # expect their modules in `sys.modules`.
        if finder:
            finder.reveal_all()
    probe.report_script_end(SystemExit())
