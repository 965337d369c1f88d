"""The file that the agent hands to an interpreter.

    boot.py --keep FD                                      a keeper
    boot.py (SCRIPT | -m MODULE | -f MODULE:NAME) [ARGS]   a worker or the template

It loads this package under a name of its own, so that neither `sys.path` nor an elasticd that
the job has installed is affected.
"""

import importlib
import os
import sys
import types

if __name__ == "__main__":
    if not (sys.flags.isolated or getattr(sys.flags, "safe_path", False)):
        del sys.path[0]
    package = types.ModuleType("_elasticd_runtime")
    package.__path__ = [os.path.dirname(__file__)]
    sys.modules[package.__name__] = package
    role = "reaper" if sys.argv[1] == "--keep" else "worker"
    importlib.import_module(f"{package.__name__}.{role}").main()
