"""The life of a worker. A warm one leaves the template here, and goes on like a cold one."""

from __future__ import annotations

import os
import sys
from typing import Any

from . import template, wire
from .connection import Connection
from .probe import Probe
from .script import Script

_boot_module = sys.modules["__main__"]  # its frame is still running when the script replaces it


def main() -> None:
    script = Script(sys.argv[1:])
    script.set_argv()
    script.set_path()
    agent = Connection.to_agent()
    order, _ = agent.receive()
    import_effects: dict[str, Any] = {}
    if isinstance(order, wire.Preload):
        spawn, import_effects = template.serve(agent, order)
        script = Script(spawn.argv[3:])  # after python, -u and boot.py
        script.set_argv()
        os.environ.clear()
        os.environ.update(spawn.env)
        agent = Connection.to_agent()
        order, _ = agent.receive()
    assert isinstance(order, wire.Assign)
    os.environ.update(order.env)
    probe = Probe(agent, script, order.paces)
    template.apply_changes(import_effects)
    probe.start()
    try:
        script.run()
    except BaseException as error:
        probe.report_end(error)
        if not (isinstance(error, SystemExit) and error.code in (None, 0)):
            os.environ[wire.SCRIPT_FAILED_VARIABLE] = "1"
        raise  # the interpreter picks the exit status and runs the exit handlers
    probe.report_end(SystemExit())
