"""Reads what a resume needs to know from the Trainer's own checkpoints."""

import json
import os
import re
from pathlib import Path
from typing import Any

from transformers import TrainerState
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

_STATE_FILE = "trainer_state.json"
_CALL_KEY = "elasticd_training_call"


def read_state(checkpoint: str | os.PathLike[str]) -> dict[str, Any]:
    """Returns the fields of the checkpoint's `TrainerState`, or none if it is unreadable."""
    try:
        return dict(json.loads(Path(checkpoint, _STATE_FILE).read_bytes()))
    except (OSError, ValueError):
        return {}


def step_of(checkpoint: str) -> int | None:
    """Returns the step in the checkpoint's name, or None if the Trainer has not named it."""
    match = re.fullmatch(rf"{PREFIX_CHECKPOINT_DIR}-(\d+)", Path(checkpoint).name)
    return int(match[1]) if match else None


def path_of(output_dir: str, step: int) -> str:
    return os.path.join(output_dir, f"{PREFIX_CHECKPOINT_DIR}-{step}")


def record_call_number(state: TrainerState, call_number: int) -> None:
    """Makes the Trainer's checkpoints say which of the calls of `train` wrote them.

    Several calls may share a directory, as in cross-validation, and none may get another's
    checkpoint. The first call leaves no mark, so most scripts' checkpoints are unchanged.
    """
    # This is the only field that takes keys of any name. Older versions lack it.
    saved_callbacks = getattr(state, "stateful_callbacks", {})
    saved_callbacks.pop(_CALL_KEY, None)
    if call_number:
        saved_callbacks[_CALL_KEY] = {"number": call_number}


def call_number_of(checkpoint: str) -> int:
    saved_callbacks = read_state(checkpoint).get("stateful_callbacks") or {}
    return int(saved_callbacks.get(_CALL_KEY, {}).get("number", 0))
