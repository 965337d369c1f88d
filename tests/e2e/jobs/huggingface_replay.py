"""Ends a Trainer after each of its snapshots, and restores that into a new one.

No agent takes part, so a restart takes milliseconds. Under torchrun, the arguments are a directory
and the names of set-ups.
"""

import contextlib
import gc
import itertools
import os
import sys
from pathlib import Path
from unittest import mock

import torch.distributed as dist
import transformers

from elasticd.agent.runtime.ipc.profile import ProfileSettings
from elasticd.trainer import Checkpointer
from elasticd.trainer.huggingface import attach, attachment, callback
from tests.e2e.jobs.huggingface_setups import SETUPS, SHARDED_SETUPS, Recorder, outcome
from tests.frameworks import offline_environment
from tests.harness import BIN, ROOT, run


class CrashError(Exception):
    pass


class SessionOnDisk:
    """Stands in for the agent. It keeps snapshots as checkpoints, and fails after each."""

    def __init__(self, directory):
        self.directory, self.step, self.reasons = directory, None, []
        self.first_step = 1  # earlier steps get no snapshot
        self.save_step = None  # at which the Trainer is asked to save

    def snapshot_step(self):
        return self.step

    def start(self, trainer_step, state):
        self.state = state
        if self.step is None:
            return None
        with Checkpointer(self.directory / str(self.step), state) as checkpointer:
            return checkpointer.restore()

    def start_without_snapshots(self, step, reason):
        self.reasons.append(reason)

    def step_done(self, step):
        return step == self.save_step

    def saving(self, step):
        return contextlib.nullcontext()

    def state_ready(self, step, is_last=False):
        if step < self.first_step:
            return
        self.step = step
        with Checkpointer(self.directory / str(step), self.state) as checkpointer:
            checkpointer.step_done(step)
        raise CrashError

    def close(self, has_finished):
        pass


@contextlib.contextmanager
def attached(session):
    """Attaches as the profile does, but with `session`, and detaches afterwards."""
    with (
        mock.patch.dict(os.environ, ProfileSettings("huggingface", "", "", 1).to_environment()),
        mock.patch.object(transformers.Trainer, "train", transformers.Trainer.train),
        mock.patch.object(attachment, "TrainerSession", lambda *_, **__: session),
        mock.patch.object(callback, "TrainerSession", lambda *_, **__: session),
    ):
        attach()
        yield session


def train(make, directory, events):
    trainer = make(directory)
    trainer.add_callback(Recorder(events))
    trainer.train()
    return outcome(trainer) | {"events": events}


def check(name, folder):
    gc.freeze()  # the Trainer collects garbage at each start, which would take most of the time
    make = (SETUPS | SHARDED_SETUPS)[name]
    expected = train(make, folder / "undisturbed", [])
    events = []
    with attached(SessionOnDisk(folder / "snapshots")):
        for crashes in itertools.count():
            assert crashes <= expected["global_step"]
            with contextlib.suppress(CrashError):
                found = train(make, folder / "out", events)
                break
    assert crashes == expected["global_step"]
    gc.unfreeze()
    for key, value in expected.items():
        assert found[key] == value, f"{name}: {key} is\n{found[key]}, not\n{value}"


def check_on_ranks(folder, count, *names):
    torchrun = [BIN / "torchrun", "--standalone", "--nproc-per-node", count]
    done = run(*torchrun, "-m", __name__, folder, *names, cwd=ROOT, env=offline_environment(folder))
    assert done.returncode == 0, done.stderr[-8000:]


if __name__ == "__main__":
    for name in sys.argv[2:]:
        check(name, Path(sys.argv[1], name))
    dist.destroy_process_group()
