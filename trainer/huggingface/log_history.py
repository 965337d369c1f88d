"""Saves `TrainerState.log_history` at a cost that does not grow with the length of the run."""

import gzip
import json
import logging
from pathlib import Path
from typing import Any

import torch
from transformers import TrainerState

from elasticd.trainer.huggingface import checkpoints

log = logging.getLogger("elasticd")

_MAX_RECENT_CHARS = 100_000


def to_json(value: object) -> str:
    """Encodes logged values. One that JSON lacks becomes a list or number if it can, else text."""

    def convert(item: Any) -> Any:
        return item.tolist() if hasattr(item, "tolist") else str(item)

    return json.dumps(value, default=convert, skipkeys=True)


class LogHistory:
    """Saves only the entries since the Trainer's last checkpoint, which has all earlier ones.

    Each entry is encoded once. If checkpoints are rare, the older of those entries are compressed
    into a tensor, which a snapshot copies at the speed of memory.
    """

    def __init__(self, state: TrainerState, output_dir: str, checkpoint: str | None) -> None:
        """`checkpoint` is the one from which the Trainer has loaded `state`, if any."""
        self._state = state
        self._output_dir = output_dir
        self._start_after(0, "")
        if checkpoint:
            self.record_checkpoint(checkpoint)

    def _start_after(self, on_disk_count: int, checkpoint: str) -> None:
        self._checkpoint = checkpoint
        self._on_disk_count = on_disk_count
        self._encoded_count = on_disk_count  # includes the entries on disk
        self._older = _compress("")  # gzip reads its concatenated outputs as one
        self._recent = ""  # JSON Lines

    def record_checkpoint(self, checkpoint: str) -> None:
        """Notes that `checkpoint` has all entries so far."""
        self._start_after(len(self._state.log_history), checkpoint)

    def state_dict(self) -> dict[str, Any]:
        entries = self._state.log_history
        if len(entries) < self._encoded_count:  # the script has removed entries
            self._start_after(0, "")
        self._recent += "".join(to_json(entry) + "\n" for entry in entries[self._encoded_count :])
        self._encoded_count = len(entries)
        if len(self._recent) > _MAX_RECENT_CHARS:
            self._older, self._recent = torch.cat([self._older, _compress(self._recent)]), ""
        return {
            "checkpoint": self._checkpoint,
            "on_disk_count": self._on_disk_count,
            "older": self._older,
            "recent": self._recent,
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self._checkpoint, self._recent = saved["checkpoint"], saved["recent"]
        self._older = saved["older"]
        text = gzip.decompress(self._older.numpy().tobytes()).decode() + self._recent
        earlier = self._read_earlier(saved["on_disk_count"])
        self._state.log_history = earlier + list(map(json.loads, text.splitlines()))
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


def _compress(text: str) -> torch.Tensor:
    return torch.frombuffer(bytearray(gzip.compress(text.encode(), mtime=0)), dtype=torch.uint8)
