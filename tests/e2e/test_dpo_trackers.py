"""The real wandb and TensorBoard, when their server or their disk fails."""

import contextlib
import os
import threading

import psutil
import pytest

from elasticd.trainer.dpo.errors import InputError
from elasticd.trainer.dpo.flags import parse_flags
from elasticd.trainer.dpo.training import trackers
from elasticd.trainer.dpo.training.metrics import MetricsLogger
from tests.dpo_runs import REQUIRED_FLAGS, metrics
from tests.harness import PATIENCE_S, fill, free_port, is_alive, small_disk, wait_until

VALUES = {"loss": 1.0, "rewards/accuracies": 1.0, "rewards/margins": 1.0}


@pytest.fixture(autouse=True)
def wandb_without_a_server(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{free_port()}")
    monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("HOME", str(tmp_path))


@pytest.fixture
def warnings(monkeypatch):
    problems = []
    monkeypatch.setattr(trackers.BackgroundTracker, "_warn", lambda _, text: problems.append(text))
    return problems


def start_logger(out_dir, flag, steps_done=2):
    config = parse_flags([*REQUIRED_FLAGS, "--out_dir", str(out_dir), flag])
    logger = MetricsLogger(config, is_writer=True)
    logger.start(steps_done, 10, {})
    return logger


def log_steps(logger, *steps):
    for step in steps:
        logger.log_step(step, VALUES, [], 1)


def charted_steps(out_dir):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    charts = EventAccumulator(str(out_dir / "tensorboard")).Reload()
    return [point.step for point in charts.Scalars("loss")]


def test_an_unreachable_wandb_server_delays_no_step_and_leaves_no_process(
    tmp_path, monkeypatch, warnings
):
    def wandb_processes():
        found = []
        for child in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                if "wandb" in " ".join(child.cmdline()):
                    found.append(child)
        return found if len(found) > 1 else None  # wandb has started its own service

    monkeypatch.setattr(trackers, "FINISH_TIMEOUT_S", 0.1)
    with start_logger(tmp_path, "--wandb_log") as logger:
        processes = wait_until(wandb_processes)
        log_steps(logger, 3, 4)
    assert (len(metrics(tmp_path)), warnings) == (2, ["has not finished in 0 s"])
    wait_until(lambda: not any(is_alive(process.pid) for process in processes))


def test_a_new_run_without_a_wandb_key_is_refused(tmp_path, monkeypatch, warnings):
    monkeypatch.delenv("WANDB_API_KEY")
    monkeypatch.setattr(trackers, "START_TIMEOUT_S", PATIENCE_S)
    with pytest.raises(InputError, match=r"cannot start W&B.*API.key.*WANDB_MODE=offline"):
        start_logger(tmp_path, "--wandb_log", steps_done=0)
    assert warnings == []


def test_a_new_run_goes_on_if_its_tracker_does_not_answer(tmp_path, monkeypatch, warnings):
    released = threading.Event()
    monkeypatch.setattr(trackers.TensorBoardTracker, "start", lambda *_: released.wait() / 0)
    monkeypatch.setattr(trackers, "START_TIMEOUT_S", 0.01)
    with start_logger(tmp_path, "--tensorboard_log", steps_done=0) as logger:
        released.set()
        log_steps(logger, 1)
    assert warnings == ["has not started in 0 s", "has failed (division by zero)"]


@pytest.mark.full
def test_wandb_gets_the_steps_that_it_missed_while_it_could_not_start(
    tmp_path, monkeypatch, warnings
):
    monkeypatch.delenv("WANDB_API_KEY")  # as on a replacement node
    monkeypatch.setattr(trackers, "_FIRST_RETRY_S", 0.01)
    with start_logger(tmp_path, "--wandb_log") as logger:
        logger.log_evaluation(3, VALUES)
        wait_until(lambda: warnings)
        monkeypatch.setenv("WANDB_MODE", "offline")  # the next attempt needs no server
        wait_until(lambda: list(tmp_path.glob("wandb/offline-run-*")))
    assert warnings[0].startswith("has failed")
    (log,) = tmp_path.glob("wandb/offline-run-*/run-*.wandb")
    assert b"eval_rewards/margins" in log.read_bytes()


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_tensorboard_catches_up_after_its_disk_was_full(tmp_path, monkeypatch, warnings):
    monkeypatch.setattr(trackers, "_FIRST_RETRY_S", 0.01)
    with small_disk(tmp_path / "tensorboard", "64k") as disk:
        fill(disk)
        with start_logger(tmp_path, "--tensorboard_log") as logger:
            log_steps(logger, 3, 4)
            wait_until(lambda: len(warnings) > 1)
            (disk / "filler").unlink()
            log_steps(logger, 5)
            wait_until(lambda: any(os.path.getsize(path) for path in disk.iterdir()))
        assert ("No space left" in warnings[0], charted_steps(tmp_path)) == (True, [3, 4, 5])


@pytest.mark.parametrize("method", ["start", "log", "close"])
def test_a_tracker_that_hangs_does_not_stop_the_run(tmp_path, monkeypatch, warnings, method):
    released = threading.Event()
    monkeypatch.setattr(trackers.TensorBoardTracker, method, lambda *_: released.wait())
    monkeypatch.setattr(trackers, "FINISH_TIMEOUT_S", 0.1)
    with start_logger(tmp_path, "--tensorboard_log") as logger:
        log_steps(logger, 1, 2, 3)
    released.set()
    assert (len(metrics(tmp_path)), warnings) == (3, ["has not finished in 0 s"])
