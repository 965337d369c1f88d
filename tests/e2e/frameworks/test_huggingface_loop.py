"""What a snapshot of the real Trainer holds, and when there is none. No agent takes part."""

import inspect
import math
import shutil

import pytest

from elasticd.agent.runtime.ipc.profile import RESUME_VARIABLE, ResumePoint
from tests.frameworks import offline_environment

pytestmark = [pytest.mark.full, pytest.mark.filterwarnings("ignore")]


@pytest.fixture
def replay(tmp_path, monkeypatch):
    """Imports late, because transformers would add seconds to every test run."""
    for name, value in offline_environment(tmp_path).items():
        monkeypatch.setenv(name, value)
    return pytest.importorskip("tests.e2e.jobs.huggingface_replay")


@pytest.fixture
def setups(replay):
    return pytest.importorskip("tests.e2e.jobs.huggingface_setups")


@pytest.fixture
def session(replay, tmp_path):
    with replay.attached(replay.SessionOnDisk(tmp_path / "snapshots")) as session:
        yield session


def crash_after(replay, session, trainer, step, checkpoint=None):
    session.first_step = step
    with pytest.raises(replay.CrashError):
        trainer.train(checkpoint)
    assert session.step == step
    session.first_step = math.inf


@pytest.mark.parametrize(
    "setup",
    [
        "evaluates",
        "each epoch",
        "ends within an epoch",
        "early stopping",
        "ends epochs early",
        "stream",
        "by length",
        "scaled",
        "masked",
        "synced reference",
    ],
)
def test_a_restore_after_every_step_changes_no_weight_log_or_event(replay, tmp_path, setup):
    replay.check(setup, tmp_path)


def test_a_snapshot_is_restored_without_loading_the_older_checkpoint(
    replay, setups, session, tmp_path
):
    crash_after(replay, session, setups.plain(tmp_path / "out"), 5)
    for name in ("model.safetensors", "optimizer.pt", "rng_state.pth"):
        (tmp_path / "out/checkpoint-3" / name).write_text("unreadable")
    assert setups.plain(tmp_path / "out").train(True).global_step == 8


def test_a_snapshot_within_an_epoch_that_began_from_a_checkpoint(replay, setups, session, tmp_path):
    def resumed(name):
        trainer = setups.plain(tmp_path / name)
        trainer.train(checkpoint)
        return setups.outcome(trainer)

    session.first_step = math.inf
    setups.plain(tmp_path / "first", save_steps=5).train()
    checkpoint = str(tmp_path / "first/checkpoint-5")
    expected = resumed("undisturbed")
    crash_after(replay, session, setups.plain(tmp_path / "out"), 6, checkpoint)
    assert resumed("out") == expected


def test_no_step_follows_the_checkpoint_of_the_last_step(setups, session, tmp_path):
    session.first_step = math.inf
    setups.plain(tmp_path / "out", max_steps=6).train()
    assert setups.plain(tmp_path / "out", max_steps=6).train(True).global_step == 6


def test_a_trainer_without_elasticd_resumes_from_a_marked_checkpoint(replay, setups, tmp_path):
    with replay.attached(replay.SessionOnDisk(tmp_path / "snapshots")) as session:
        crash_after(replay, session, setups.plain(tmp_path / "out"), 4)
    assert "elasticd_first_call" in (tmp_path / "out/checkpoint-3/trainer_state.json").read_text()
    trainer = setups.plain(tmp_path / "out", restore_callback_states_from_checkpoint=True)
    assert trainer.train(True).global_step == 8


def test_with_another_batch_size_the_position_follows_from_the_step(
    replay, setups, session, tmp_path
):
    crash_after(replay, session, setups.plain(tmp_path / "out"), 3)
    events = []
    larger = setups.plain(
        tmp_path / "out", [setups.Recorder(events)], per_device_train_batch_size=4
    )
    larger.train()  # an epoch now has 2 steps
    assert [step for name, step in events if name in ("on_step_end", "on_epoch_end")] == [4, 4]
    assert larger.state.epoch == 2


def test_a_requested_save_follows_the_snapshot_and_changes_nothing(replay, setups, tmp_path):
    expected = replay.train(setups.plain, tmp_path / "undisturbed", [])
    with replay.attached(replay.SessionOnDisk(tmp_path / "snapshots")) as session:
        session.save_step = 2
        crash_after(replay, session, setups.plain(tmp_path / "out"), 2)
        assert not (tmp_path / "out/checkpoint-2").exists()
        found = replay.train(setups.plain, tmp_path / "out", [])
    assert found | {"events": None} == expected | {"events": None}


def test_each_call_gets_only_the_checkpoint_that_it_wrote(setups, session, tmp_path, monkeypatch):
    from elasticd.trainer.huggingface import attachment

    def first_steps(folds, flag):
        attachment._call_counts.clear()
        steps = []
        for fold in folds:
            events = []
            recorder = setups.Recorder(events)
            setups.plain(tmp_path / "out", [recorder], save_steps=(2, 7)[fold]).train(flag)
            steps.append(events[0][1])
        return steps

    session.first_step, chosen = math.inf, str(tmp_path / "out/kept")
    assert run_as_script(first_steps, [0, 1], None) == [1, 1]
    shutil.copytree(tmp_path / "out/checkpoint-7", chosen)
    monkeypatch.setenv(RESUME_VARIABLE, *ResumePoint(chosen).to_environment().values())
    starts = (([0, 1], None), ([0, 1], chosen), ([1], None), ([0], None))
    assert [run_as_script(first_steps, *start) for start in starts] == [[1, 8], [1, 8], [8], [1]]
    assert (tmp_path / "out/checkpoint-2").exists()  # the earlier call has rotated nothing


def run_as_script(function, *args):
    """Calls `function` from the top level of a script, so that the test's own loop is not seen."""
    script = {"__name__": "__main__", "function": function, "args": args}
    exec("result = function(*args)", script)
    return script["result"]


def test_a_callback_that_looks_at_a_batch_leaves_the_restored_position(replay, setups, tmp_path):
    class Looks(setups.transformers.TrainerCallback):
        def on_train_begin(self, *_, train_dataloader, **__):
            next(iter(train_dataloader))

    expected = replay.train(lambda d: setups.plain(d, [Looks()]), tmp_path / "undisturbed", [])
    with replay.attached(replay.SessionOnDisk(tmp_path / "snapshots")) as session:
        crash_after(replay, session, setups.plain(tmp_path / "out", [Looks()]), 2)
        found = replay.train(lambda d: setups.plain(d, [Looks()]), tmp_path / "out", [])
    assert found["weights"] == expected["weights"]


def test_the_script_keeps_its_own_callback_and_its_trainer_is_left_as_it_was(
    setups, session, tmp_path
):
    import transformers

    from elasticd.trainer.huggingface import ElasticCallback, attach

    class Watcher(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            callbacks = trainer.callback_handler.callbacks
            counts.add(sum(isinstance(one, ElasticCallback) for one in callbacks))

    attach()
    session.first_step, counts = math.inf, set()
    for own in ([], [ElasticCallback()]):
        trainer = setups.plain(tmp_path / "out", [Watcher(), *own])
        callbacks = list(trainer.callback_handler.callbacks)
        trainer.train()
        assert trainer.callback_handler.callbacks == callbacks
        assert not [
            name for name in vars(trainer) if inspect.isfunction(getattr(type(trainer), name, 0))
        ]
    assert (counts, session.reasons) == ({1}, [])


@pytest.mark.parametrize(
    ("arguments", "methods", "reason"),
    [
        ({"auto_find_batch_size": True}, [], "auto_find_batch_size"),
        ({"ignore_data_skip": True}, [], "ignore_data_skip"),
        ({"dataloader_in_order": False, "dataloader_num_workers": 2}, [], "in_order=False"),
        ({}, ["_inner_training_loop"], "replaces Trainer._inner_training_loop"),
        ({}, ["_load_optimizer_and_scheduler"], "replaces Trainer._load_optimizer_and_scheduler"),
    ],
)
def test_a_trainer_that_cannot_be_captured_says_why_and_still_saves_on_request(
    setups, session, tmp_path, arguments, methods, reason
):
    trainer = setups.plain(tmp_path / "out", save_strategy="no", **arguments)
    for name in methods:
        method = getattr(trainer, name)
        setattr(trainer, name, lambda *args, method=method, **kwargs: method(*args, **kwargs))
    session.save_step = 2
    assert trainer.train().global_step == 8
    assert reason in "".join(session.reasons)
    assert (tmp_path / "out/checkpoint-2/optimizer.pt").exists()


def test_the_reasons_that_come_from_a_class_or_a_version(setups, tmp_path, monkeypatch):
    import accelerate
    import transformers
    import trl

    from elasticd.trainer.huggingface.support import reason_against_snapshots

    class KeepsAverage(transformers.TrainerCallback):
        on_save = on_train_begin = lambda *_, **__: None

    trainer = setups.plain(tmp_path)
    assert reason_against_snapshots(trainer, None) == ""
    assert "hyperparameter search" in reason_against_snapshots(trainer, {"learning_rate": 1})
    assert "KeepsAverage" in reason_against_snapshots(setups.plain(tmp_path, [KeepsAverage]), None)
    grpo = object.__new__(trl.GRPOTrainer)
    assert "GRPOTrainer" in reason_against_snapshots(grpo, None)
    fsdp1 = accelerate.FullyShardedDataParallelPlugin(fsdp_version=1, sync_module_states=False)
    monkeypatch.setattr(trainer.accelerator.state, "fsdp_plugin", fsdp1, raising=False)
    assert "FSDP1" in reason_against_snapshots(trainer, None)
    monkeypatch.delattr(transformers.Trainer, "_run_epoch")
    assert "has no Trainer._run_epoch" in reason_against_snapshots(trainer, None)


def test_a_snapshot_has_only_the_log_entries_since_the_last_checkpoint(replay, tmp_path, caplog):
    from transformers import TrainerState

    from elasticd.trainer.huggingface.log_history import LogHistory

    def restored():
        LogHistory(new := TrainerState(), str(tmp_path), None).load_state_dict(saved)
        return new.log_history

    state = TrainerState(log_history=[{"loss": 1 / n, "step": n} for n in range(1, 1000)])
    (checkpoint := tmp_path / "checkpoint-999").mkdir()
    state.save_to_json(checkpoint / "trainer_state.json")
    history = LogHistory(state, str(tmp_path), str(checkpoint))
    state.log_history.append({"loss": math.inf, "step": 1000})
    saved = history.state_dict()
    assert len(str(saved)) < 500
    assert restored() == state.log_history
    checkpoint.rename(later := tmp_path / "checkpoint-2000")
    assert restored() == state.log_history
    shutil.rmtree(later)
    assert restored() == state.log_history[-1:]
    assert "lacks its first 999 entries" in caplog.text


def test_without_checkpoints_older_log_entries_are_compressed(replay, tmp_path):
    from transformers import TrainerState

    from elasticd.trainer.huggingface.log_history import LogHistory

    history = LogHistory(state := TrainerState(), str(tmp_path), None)
    for step in range(1, 9000):
        state.log_history.append({"loss": 1 / step, "step": step})
        saved = history.state_dict()
    assert len(saved["recent"]) <= 100_000
    LogHistory(restored := TrainerState(), str(tmp_path), None).load_state_dict(saved)
    assert restored.log_history == state.log_history


def test_three_ranks_add_their_gradients_in_the_same_order_after_a_restore(replay, tmp_path):
    replay.check_on_ranks(tmp_path, 3, "regrouped buckets", "watched", "stream")
