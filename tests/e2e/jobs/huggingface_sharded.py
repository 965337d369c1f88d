"""Trains one of the sharded set-ups, after an undisturbed run without the callback."""

import json
import os
import sys
from pathlib import Path
from unittest import mock

import transformers

from elasticd.agent.runtime.ipc.profile import PROFILE_VARIABLE
from tests.e2e.jobs.huggingface_setups import SHARDED_SETUPS, outcome


def train(name):
    trainer = SHARDED_SETUPS[sys.argv[1]](Path(name))
    trainer.args.logging_steps = 1
    if name == "undisturbed":
        trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
    Path(f"{name}-{os.environ['RANK']}.json").write_text(json.dumps(outcome(trainer)))


if os.environ["ELASTICD_GENERATION"] == "1":
    with mock.patch.dict(os.environ, {PROFILE_VARIABLE: ""}):
        train("undisturbed")
train("out")
