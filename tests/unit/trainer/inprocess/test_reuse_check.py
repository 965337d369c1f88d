import os
import subprocess
import sys
import time

from elasticd.trainer.inprocess.reuse_check import ResourceUsage, ReuseCheck


def test_code_that_was_imported_late_and_then_edited_makes_a_process_unfit(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    fitness, path = ReuseCheck(ResourceUsage(1 << 40, 999, 999)), tmp_path / "late_model.py"
    assert fitness.why_not_reusable() is None
    path.write_text("")
    __import__("late_model")
    os.utime(path, (time.time() + 5,) * 2)
    assert fitness.why_not_reusable() == f"{path} has changed"
    del sys.modules["late_model"]
    path.unlink()


def test_so_does_a_child_that_each_call_leaves_behind():
    fitness = ReuseCheck(ResourceUsage(1 << 40, 999, 999))
    assert fitness.why_not_reusable() is None
    with subprocess.Popen("cat", stdin=subprocess.PIPE):
        assert fitness.why_not_reusable() == "its child process count had grown by 1"


def test_a_module_that_was_noted_before_a_fork_is_still_watched(tmp_path, monkeypatch):
    for name in ("kept_library", "generated"):
        (tmp_path / f"{name}.py").write_text("")
    fitness = ReuseCheck(ResourceUsage(1 << 40, 999, 999))
    monkeypatch.syspath_prepend(tmp_path)
    kept, generated = map(__import__, ("kept_library", "generated"))
    subprocess.run("true", preexec_fn=int, check=True)  # that makes it a real fork
    os.utime(kept.__file__, (1, 1))
    assert fitness.why_not_reusable() == f"{kept.__file__} has changed"
    for module in (kept, generated):
        os.unlink(sys.modules.pop(module.__name__).__file__)
    assert fitness.why_not_reusable() is None
