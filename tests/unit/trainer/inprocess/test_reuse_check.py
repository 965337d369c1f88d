"""When an interrupted worker must be replaced instead of reused."""

import os
import subprocess
import sys
import time

from elasticd.trainer.inprocess.reuse_check import ResourceUsage, ReuseCheck

GENEROUS_LIMITS = ResourceUsage(memory=1 << 40, threads=999, descriptors=999)


def test_code_that_was_imported_late_and_then_edited_prevents_reuse(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    check = ReuseCheck(GENEROUS_LIMITS)
    path = tmp_path / "late_model.py"
    assert check.why_not_reusable() is None
    path.write_text("")
    __import__("late_model")
    os.utime(path, (time.time() + 5,) * 2)
    assert check.why_not_reusable() == f"{path} has changed"
    del sys.modules["late_model"]
    path.unlink()


def test_a_child_process_that_a_call_leaves_behind_prevents_reuse():
    check = ReuseCheck(GENEROUS_LIMITS)
    assert check.why_not_reusable() is None
    with subprocess.Popen("cat", stdin=subprocess.PIPE):
        assert check.why_not_reusable() == "its child process count had grown by 1"


def test_a_module_that_was_tracked_before_a_fork_is_still_watched(tmp_path, monkeypatch):
    for name in ("kept_library", "generated"):
        (tmp_path / f"{name}.py").write_text("")
    check = ReuseCheck(GENEROUS_LIMITS)
    monkeypatch.syspath_prepend(tmp_path)
    kept, generated = map(__import__, ("kept_library", "generated"))
    subprocess.run("true", preexec_fn=int, check=True)  # `preexec_fn` forces a real fork
    os.utime(kept.__file__, (1, 1))
    assert check.why_not_reusable() == f"{kept.__file__} has changed"
    for module in (kept, generated):
        os.unlink(sys.modules.pop(module.__name__).__file__)
    assert check.why_not_reusable() is None
