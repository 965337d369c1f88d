"""Saves `TrainerState.log_history` at a cost that does not grow with the length of the run."""

import json
import logging
from pathlib import Path
from typing import Any

from transformers import TrainerState

from elasticd.trainer.huggingface import checkpoints

log = logging.getLogger("elasticd")


def to_json(value: object) -> str:
    """Encodes logged values. One that JSON lacks becomes a list or number if it can, else text."""

    def convert(item: Any) -> Any:
        return item.tolist() if hasattr(item, "tolist") else str(item)

    return json.dumps(value, default=convert, skipkeys=True)


class LogHistory:
    """Saves only the entries since the Trainer's last checkpoint, which has all earlier ones.

    Each entry is encoded once, so a run without checkpoints pays only for a copy of the text.
    """

    def __init__(self, state: TrainerState, output_dir: str, checkpoint: str | None) -> None:
        """`checkpoint` is the one from which the Trainer has loaded `state`, if any."""
        self._state = state
        self._output_dir = output_dir
        self._checkpoint = ""
        self._on_disk_count = 0
        self._encoded_count = 0  # includes the entries on disk
        self._recent = ""  # JSON Lines
        if checkpoint:
            self.record_checkpoint(checkpoint)

    def record_checkpoint(self, checkpoint: str) -> None:
        """Notes that `checkpoint` has all entries so far."""
        self._checkpoint = checkpoint
        self._on_disk_count = self._encoded_count = len(self._state.log_history)
        self._recent = ""

    def state_dict(self) -> dict[str, Any]:
        entries = self._state.log_history
        if len(entries) < self._encoded_count:  # the script has removed entries
            self._on_disk_count = self._encoded_count = 0
            self._recent = ""
        self._recent += "".join(to_json(entry) + "\n" for entry in entries[self._encoded_count :])
        self._encoded_count = len(entries)
        return {
            "checkpoint": self._checkpoint,
            "on_disk_count": self._on_disk_count,
            "recent": self._recent,
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self._checkpoint, self._recent = saved["checkpoint"], saved["recent"]
        earlier = self._read_earlier(saved["on_disk_count"])
        self._state.log_history = earlier + list(map(json.loads, self._recent.splitlines()))
        self._on_disk_count = len(earlier)
        self._encoded_count = len(self._state.log_history)

    def _read_earlier(self, count: int) -> list[dict[str, float]]:
        if count == 0:
            return []
        # The Trainer may have replaced the checkpoint by a later one, which has the same entries.
        for checkpoint in (Path(self._checkpoint), *Path(self._output_dir).glob("checkpoint-*")):
            entries = checkpoints.read_state(checkpoint).get("log_history", [])
            if len(entries) >= count:
                return list(entries[:count])
        log.warning(
            "log_history lacks its first %d entries, because %s is gone. Training is not affected",
            count,
            self._checkpoint,
        )
        return []
