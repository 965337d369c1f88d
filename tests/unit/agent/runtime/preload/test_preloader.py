"""Which imports the fork server rejects."""

import json
import sys

import pytest

from tests.harness import run

PRELOADS = """
import json, sys
from elasticd.agent.runtime.ipc.helper_messages import PreloadRequest
from elasticd.agent.runtime.preload.preloader import Preloader

changes, left_out = json.loads(sys.argv[1])
usual = dict(file="", context={}, is_leading=False, inherited_changes=[], required_variables=[])
planned = [dict(usual, name=name, script_changes=changes) for name in sys.argv[2:]]
Preloader().preload(PreloadRequest(planned, [], [], [], left_out))
"""
GROUPS = """
_world = None
class Members:
    @property
    def WORLD(self): return _world
"""


def preload(folder, modules, changes=(), left_out=()):
    for name, source in modules.items():
        path = folder / f"{name.replace('.', '/')}.py"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(source)
    names = [name for name in modules if name not in left_out]
    return run(sys.executable, "-c", PRELOADS, json.dumps([changes, left_out]), *names, cwd=folder)


@pytest.mark.parametrize("handled", ["Exception", "BaseException"])
def test_an_import_is_rejected_before_it_runs_a_left_out_module(tmp_path, handled):
    modules = {"slow": "print('ran')", "user": f"try: import slow\nexcept {handled}: pass"}
    done = preload(tmp_path, modules, left_out=["slow"])
    assert "NotPreloadable: user imports slow" in done.stderr
    assert done.stdout == ""


def test_only_deepspeed_may_keep_the_default_group_as_a_default_argument(tmp_path):
    source = "import groups\ndef barrier(group=groups.Members().WORLD): pass"
    modules = {"groups": GROUPS, "deepspeed.comm.torch": source, "other": source}
    done = preload(tmp_path, modules, changes=["groups _world"])
    assert "NotPreloadable: other uses groups._world" in done.stderr
