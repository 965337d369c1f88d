"""How training calls are told apart, within one process and after a restart."""

import gc
import linecache
import runpy
import textwrap
import weakref

import pytest

from elasticd.trainer.frameworks.call_record import CallRecordFile
from elasticd.trainer.frameworks.call_site import TrainingCall

CALL = TrainingCall("identity", "site", "source", "inputs", may_repeat=False)


@pytest.fixture
def run(tmp_path):
    def run(source, **variables):
        """Runs a script, and returns the calls that it has made to `train`."""
        path, calls = tmp_path / "script.py", []
        header = "def train(*_): calls.append(TrainingCall.from_stack({}))\n"
        path.write_text(header + textwrap.dedent(source))
        linecache.checkcache()
        runpy.run_path(
            path, {"calls": calls, "TrainingCall": TrainingCall, **variables}, "__main__"
        )
        return calls

    return run


@pytest.mark.parametrize(
    ("source", "may_repeat"),
    [
        ("if 0 not in done: train()\nif 1 not in done: train()", False),
        (
            """
            def first(): train()
            def second(): train()
            if not done: first()
            second()
            """,
            False,
        ),
        (
            """
            def main():
                for fold, model in enumerate([object(), object()]):
                    with open(__file__):
                        if fold not in done:
                            train()
            main()
            """,
            True,
        ),
        ("for trial in [{'lr': 0.1}, {'lr': 0.2}][len(done):]: train()", True),
        ("[train() for fold in range(2) if fold not in done]", True),
    ],
)
def test_a_call_keeps_its_site_when_an_earlier_one_is_skipped(run, source, may_repeat):
    first, second = run(source, done=[])
    assert first != second
    assert run(source, done=[0]) == [second]
    assert second.may_repeat == may_repeat


def test_a_call_keeps_its_site_when_it_resumes_or_the_script_is_edited(run):
    source = "if path:\n    train(str(path))\nelse:\n    train()\n"
    [before], [after] = run(source, path=None), run(f"print()\n{source}", path="checkpoint-5")
    assert before.site == after.site


def test_a_while_loop_may_repeat_a_call(run):
    first, second = run("while len(calls) < 2: train()")
    assert first == second and first.may_repeat


def test_reading_a_loops_variables_keeps_no_model_alive(run):
    source = """
        class Model: ...
        def main():
            for fold in range(1):
                model = Model()
                reference = weakref.ref(model)
                train()
                del model
                gc.collect()
                calls.append(reference())
                own = locals()
                train()
                calls.append(own["fold"])
        main()
    """
    assert run(source, weakref=weakref, gc=gc)[1::2] == [None, 0]


@pytest.fixture
def record(tmp_path):
    return CallRecordFile(tmp_path / "series", "identity")


def test_only_the_same_call_of_a_later_generation_gets_the_directory(record):
    first, _ = record.claim(CALL, ("run", 1))
    first.mkdir()
    assert record.claim(CALL, ("run", 2)) == record.claim(CALL, ("next", 1)) == (first, "")
    repeated, _ = record.claim(CALL, ("next", 1))
    assert not first.exists()
    # After a restart, the second call from this site may be another one than before.
    later = [record.claim(CALL, ("next", 2))[0] for _ in range(2)]
    assert len({first, repeated, *later}) == 4


@pytest.mark.parametrize(
    ("before", "after", "is_same"),
    [
        ("train()", "def main(): train()\nmain()", True),
        ("train()", "if calls: train()\ntrain()", True),
        ("for x in [1]: train()", "def main():\n for y in [1]: train()\nmain()", True),
        ("for x in [1]: train()", "def main():\n for y in [2]: train()\nmain()", False),
        ("train()\ntrain()", "def main(): train()\nmain()", False),
        # Without an edit, another place is another call.
        ("if again: train()\ntrain()", "if again: train()\ntrain()", False),
    ],
)
def test_an_edit_that_moves_the_only_call_keeps_its_snapshots(run, record, before, after, is_same):
    directories = [record.claim(call, ("run", 1))[0] for call in run(before, again=False)]
    directory, _ = record.claim(run(after, again=True)[0], ("next", 1))
    assert (directory == directories[-1]) == is_same


@pytest.mark.parametrize(
    ("end", "changes", "is_same"),
    [
        (None, {"inputs": "another directory"}, True),
        ("finish", {"inputs": "another directory"}, False),
        ("finish", {"source": "edited"}, True),
        ("finish", {"source": "edited", "site": "moved"}, False),
        ("discard", {"source": "edited", "site": "moved"}, False),
    ],
)
def test_the_next_call_does_not_continue_a_finished_one(record, end, changes, is_same):
    first, _ = record.claim(CALL, ("run", 1))
    if end:
        getattr(record, end)()
    assert (record.claim(CALL._replace(**changes), ("run", 2))[0] == first) == is_same


def test_snapshots_that_could_not_be_restored_are_kept_but_out_of_reach(record):
    first, _ = record.claim(CALL, ("run", 1))
    first.mkdir()
    record.discard("it is corrupt")
    second, problem = record.claim(CALL, ("run", 2))
    assert (second != first, problem, first.exists()) == (True, "it is corrupt", True)
    assert record.claim(CALL, ("run", 3)) == (second, "")


def test_two_unfinished_loads_in_a_row_discard_the_snapshots(record):
    directories = []
    for generation, is_finished in enumerate([False, True, False, False, True]):
        directories.append(record.claim(CALL, ("run", generation))[0])
        loading = record.loading()
        loading.__enter__()
        if is_finished:
            loading.__exit__(None, None, None)
    assert [directory == directories[0] for directory in directories] == [True] * 4 + [False]


@pytest.mark.parametrize("text", ["", "[]", '{"token": "../..", "call": "site-1"}'])
def test_a_corrupt_record_restores_nothing(record, tmp_path, text):
    first, _ = record.claim(CALL, ("run", 1))
    (tmp_path / "series" / "identity.json").write_text(text)
    second, _ = record.claim(CALL, ("run", 2))
    assert second != first and second.parent == first.parent
