"""A small training job and file helpers for the Checkpointer's tests."""

import os
import random

import numpy as np
import torch
from torch import nn

from elasticd.trainer import Checkpointer


class Box:
    def __init__(self, value=None):
        self.value = value

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


class Training:
    """A job with lazy optimizer state, buffers, a schedule, and three random generators."""

    def __init__(self, width=4):
        for seed in (torch.manual_seed, random.seed, np.random.seed):
            seed(0)
        self.model = nn.Sequential(nn.Linear(4, width), nn.BatchNorm1d(width), nn.Dropout(0.3))
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.1)
        self.schedule = torch.optim.lr_scheduler.MultiStepLR(self.optimizer, [3, 7])
        self.state = {"model": self.model, "optimizer": self.optimizer, "schedule": self.schedule}

    def step(self):
        self.optimizer.zero_grad()
        self.model(torch.randn(8, 4) * random.random() + np.random.rand()).square().sum().backward()
        self.optimizer.step()
        self.schedule.step()

    def run(self, directory, until, **options):
        with Checkpointer(
            directory, self.state, **{"checkpoint_every": 2} | options
        ) as checkpointer:
            self.resumed_from = checkpointer.restore()
            for step in range(self.resumed_from, until):
                self.step()
                checkpointer.step_done(step + 1)
        return self

    def assert_equals(self, other):
        exactly = {"rtol": 0, "atol": 0}
        torch.testing.assert_close(self.model.state_dict(), other.model.state_dict(), **exactly)
        ours, theirs = self.optimizer.state_dict(), other.optimizer.state_dict()
        torch.testing.assert_close(ours["state"], theirs["state"], **exactly)
        assert ours["param_groups"] == theirs["param_groups"]
        assert self.schedule.state_dict() == other.schedule.state_dict()


def names(directory):
    return sorted(os.listdir(directory))


def flip_bit(path, position):
    data = bytearray(path.read_bytes())
    data[position] ^= 2
    path.write_bytes(data)
