"""Reads what a resume needs to know from the Trainer's own checkpoints."""

import json
import os
import re
from pathlib import Path
from typing import Any, NamedTuple

from transformers import TrainerState
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

_STATE_FILE = "trainer_state.json"
_FIRST_CALL_KEY = "elasticd_first_call"
# If the checkpoint has this key, the agent accepts that an earlier call starts from step 0.
_LATER_CALL_KEY = "elasticd_training_call"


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


class CallMark(NamedTuple):
    """Says which call of `train` wrote a checkpoint.

    Several calls may share a directory, as in cross-validation, and none may get another's
    checkpoint. A restarted script may skip its finished calls, so their number is not enough.
    """

    number: int = 0  # of the earlier calls in the process that had the same directory
    site: str = ""  # the place in the script
    source: str = ""  # a digest of the script

    @classmethod
    def read(cls, checkpoint: str) -> "CallMark":
        saved = read_state(checkpoint).get("stateful_callbacks") or {}
        return cls(**saved.get(_LATER_CALL_KEY, saved.get(_FIRST_CALL_KEY, {})))

    def is_same_call(self, other: "CallMark") -> bool:
        """Goes by the number if the script has been edited, which may have moved the call."""
        is_unchanged = self.source == other.source
        return self.site == other.site if is_unchanged else self.number == other.number

    def add_to(self, state: TrainerState) -> None:
        # This is the only field that takes keys of any name. Older versions lack it.
        saved = getattr(state, "stateful_callbacks", {})
        for key in (_FIRST_CALL_KEY, _LATER_CALL_KEY):
            saved.pop(key, None)
        saved[_LATER_CALL_KEY if self.number else _FIRST_CALL_KEY] = self._asdict()
