"""The imports that a cold worker reports."""

import json
import subprocess
import sys

import pytest

LAZY_PACKAGE = """
import importlib

def __getattr__(name):
    if name != "Heavy":
        raise AttributeError(name)
    return importlib.import_module("lazy.heavy").Heavy
"""
RUN_AND_REPORT = """
import json, sys
from elasticd.agent.runtime.preload.import_tracker import ImportTracker
from elasticd.agent.runtime.script import ScriptRunner
sys.path.append(sys.argv[1])
script = ScriptRunner(sys.argv[2:])
tracker = ImportTracker(script)
tracker.install()
script.run()
print(json.dumps(tracker.take_report().modules))
"""


def test_a_module_that_a_package_loads_lazily_is_reported_as_a_leading_import(tmp_path):
    """`elasticd.trainer` loads its slow modules in this way, and they must be preloaded."""
    site = tmp_path / "site-packages"
    (site / "lazy").mkdir(parents=True)
    (site / "lazy" / "__init__.py").write_text(LAZY_PACKAGE)
    (site / "lazy" / "heavy.py").write_text("class Heavy: pass")
    script = tmp_path / "train.py"
    script.write_text("from lazy import Heavy")
    argv = [sys.executable, "-c", RUN_AND_REPORT, site, script]
    reported = json.loads(subprocess.check_output(argv, timeout=60))
    assert [module["name"] for module in reported] == ["lazy", "lazy.heavy"]
    for module in reported:
        assert module["is_loaded"] and module["is_leading"] and not module["script_changes"]


def test_the_temporary_directory_of_torch_2_8_is_not_part_of_later_imports_context(tmp_path):
    site = tmp_path / "site-packages"
    jit = site / "torch" / "distributed" / "nn" / "jit"
    jit.mkdir(parents=True)
    (jit / "instantiator.py").write_text("import sys; sys.path.append('/tmp/own-directory')")
    (site / "torch" / "__init__.py").write_text(
        "get_default_dtype = lambda: 'float32'\nimport torch.distributed.nn.jit.instantiator, later"
    )
    (site / "later.py").touch()
    (script := tmp_path / "train.py").write_text("import torch")
    argv = [sys.executable, "-c", RUN_AND_REPORT.replace("append(", "insert(0, "), site, script]
    (reported,) = json.loads(subprocess.check_output(argv, timeout=60))
    assert [(m["name"], m["context"]) for m in reported["nested"]] == [("later", {})]


@pytest.mark.parametrize("by_script", [False, True])
def test_only_the_scripts_removal_of_a_module_is_its_change(tmp_path, by_script):
    """setuptools removes distutils from `sys.modules`, and imports it again."""
    (site := tmp_path / "site-packages").mkdir()
    (site / "first.py").touch()
    (site / "later.py").touch()
    remove = "import sys, first; del sys.modules['first']\n"
    (site / "again.py").write_text(("" if by_script else remove) + "import first")
    (script := tmp_path / "train.py").write_text(remove * by_script + "import again, later")
    argv = [sys.executable, "-c", RUN_AND_REPORT, site, script]
    later = json.loads(subprocess.check_output(argv, timeout=60))[-1]
    assert later["script_changes"] == ["sys.modules first"] * by_script
