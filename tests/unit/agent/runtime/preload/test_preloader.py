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
preloader = Preloader()
preloader.preload(PreloadRequest(planned, [], [], [], left_out))
print([preloaded.env_changes for preloaded in preloader.imports])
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


@pytest.mark.parametrize(
    "statement", ["os.environ[NAME] = '1'", "os.environ.setdefault(NAME, '1')"]
)
def test_workers_repeat_an_imports_choice_of_the_nvml_check(tmp_path, monkeypatch, statement):
    """Lightning and DeepSpeed set the variable that the fork server also needs for itself."""
    name = "PYTORCH_NVML_BASED_CUDA_CHECK"
    monkeypatch.delenv(name, raising=False)
    modules = {
        "checks": f"import os; assert os.getenv({name!r}) == '1'",
        "chooses": f"import os; NAME = {name!r}; {statement}",
    }
    assert preload(tmp_path, modules).stdout.strip() == str([{}, {name: "1"}])


def test_backups_are_rarer_if_nvml_is_slow_to_initialize(tmp_path):
    slow_nvml = """if True:
        import time, __main__
        nvml = __main__.preloader.nvml
        nvml.release = lambda: True
        nvml.restore = lambda: (print("nvmlInit"), time.sleep(0.1))
    """
    uses_cpu = "import time; now = time.process_time(); time.process_time = lambda: now + 0.6"
    modules = {"first": slow_nvml, "second": uses_cpu, "third": uses_cpu, "fourth": ""}
    assert preload(tmp_path, modules).stdout.count("nvmlInit") == 1


def test_an_earlier_progress_bar_does_not_leave_out_a_package_that_imports_tqdm(tmp_path):
    modules = {"tqdm": "class Bar: monitor = None", "user": "import tqdm; _lock = monitor = 1"}
    assert preload(tmp_path, modules, ["tqdm:Bar _lock", "tqdm:Bar monitor"]).returncode == 0
