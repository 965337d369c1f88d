"""What keeps a function from being restarted in its process."""

import os

from elasticd.trainer.inprocess.wrapper import _find_rank_variable_in_callers


def test_a_rank_variable_read_outside_the_function_counts_only_if_it_can_change(monkeypatch):
    def script():
        os.environ.get("WORLD_SIZE")
        return _find_rank_variable_in_callers()

    monkeypatch.delenv("ELASTICD_NNODES", raising=False)
    assert script() is None
    monkeypatch.setenv("ELASTICD_NNODES", "2:2")
    assert script() is None
    monkeypatch.setenv("ELASTICD_NNODES", "2:3")
    # The full name must not appear here, where it would count as a read by a caller.
    assert script().startswith("WORLD")
    assert _find_rank_variable_in_callers() is None
