"""How `--profile` attaches the callback, with small stand-ins for transformers and for elasticd."""

import pytest

from tests.warm import Environment, restart

TRANSFORMERS = {
    "transformers/__init__": "import os; MODE = os.getenv('MODE')",
    "transformers/trainer": "class Trainer: callbacks = 0",
    "trl": "import os; from transformers.trainer import Trainer; SEEN = Trainer.callbacks",
    "later": "import os, trl; SEEN, IMPORT_PID = trl.Trainer.callbacks, os.getpid()",
}
INTEGRATION = "elasticd/trainer/huggingface"
ATTACH = "from transformers.trainer import Trainer\ndef attach(): Trainer.callbacks += 1"
SCRIPT = """
os.environ["MODE"] = "set before the imports"
import {first}
import later, transformers
facts = [transformers.MODE, later.trl.SEEN, later.SEEN]
note(pid=os.getpid(), facts=facts, is_shared=later.IMPORT_PID != os.getpid())
signal.pause()
"""


def start(launcher, packages, profile="huggingface", first="trl"):
    env = Environment(launcher, TRANSFORMERS | packages)
    flags = ["--profile", profile, "--checkpoint-dir", "out"]
    return env.start(SCRIPT.format(first=first), *flags)


@pytest.mark.parametrize("first", ["trl", "transformers.trainer", INTEGRATION.replace("/", ".")])
def test_the_callback_is_attached_once_and_later_imports_stay_preloaded(launcher, first):
    agent = start(launcher, {INTEGRATION: ATTACH}, first=first)
    cold = launcher.notes(2)
    assert agent.warm()["left_out"] == {}
    warm = restart(launcher)
    assert [note["facts"] for note in cold + warm] == [["set before the imports", 1, 1]] * 4
    assert [note["is_shared"] for note in warm] == [True, True]


@pytest.mark.parametrize(
    ("packages", "profile", "first", "reason"),
    [
        ({}, "huggingface", "trl", "elasticd is not installed for"),
        ({INTEGRATION: ""}, "huggingface", "trl", "is too old there"),
        ({INTEGRATION: "def attach(): 1 / 0"}, "huggingface", "trl", "ZeroDivisionError"),
        ({"pytorch_lightning": ""}, "lightning", "pytorch_lightning", "is not installed for"),
    ],
)
def test_a_job_runs_without_the_callback_and_says_why(launcher, packages, profile, first, reason):
    agent = start(launcher, packages, profile, first)
    launcher.notes(2)
    agent.warm()
    assert [note["facts"][1:] for note in restart(launcher)] == [[0, 0]] * 2
    agent.until(lambda: reason in " ".join(agent.ctl("status").split()))
