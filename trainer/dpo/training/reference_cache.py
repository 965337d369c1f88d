"""The reference's log-probabilities: computed once, so that no second model stays in memory.

The file has a record for each sample id, with a checksum. One that was never written, or only in
part, fails that, and is computed again. A note beside it says how far an order of samples is done.
"""

import contextlib
import os
import re
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
import xxhash

from elasticd.trainer.dpo import files
from elasticd.trainer.dpo.collectives import StartupCollectives
from elasticd.trainer.dpo.data.dataset import PairDataset
from elasticd.trainer.dpo.errors import RunError, explain_write_errors

_LOG_PROB_SUMS = struct.Struct("<ff")
_ENTRY_BYTES = _LOG_PROB_SUMS.size + 8


@dataclass(frozen=True)
class SampleRange:
    """The first so many samples of an order."""

    order_key: str
    sample_at: Callable[[int], int]
    count: int


class ReferenceCache:
    def __init__(
        self, pairs: PairDataset, need: SampleRange, cache: Path, label: str, origin: object
    ) -> None:
        """`origin` has all that the values depend on, but for the data."""
        self.dataset, self.sample_range = pairs, need
        name = re.sub(r"[^\w.-]", "_", label)
        self.directory = cache / f"{name}-{files.hash_values(origin, pairs.summary.digest)}"
        self._path, self._progress_path = (
            self.directory / "sums",
            self.directory / f"done-{need.order_key}",
        )
        self._entries = b""

    def is_complete(self) -> bool:
        with contextlib.suppress(OSError, ValueError):
            count, size = map(int, self._progress_path.read_text().split())
            return count >= self.sample_range.count and self._path.stat().st_size >= size
        return False

    def compute(
        self,
        score: Callable[[Sequence[int]], torch.Tensor],
        at_once: int,
        world: StartupCollectives,
        tell: Callable[[int], None],
    ) -> None:
        """Collective. `score` shares samples out over the ranks, and gives each rank all sums."""
        for start in range(0, self.sample_range.count, at_once):
            samples = [
                *map(
                    self.sample_range.sample_at,
                    range(start, min(start + at_once, self.sample_range.count)),
                )
            ]
            if missing := world.run_on_rank0(lambda: self._find_missing(samples)):  # noqa: B023
                sums = score(missing)
                world.run_on_rank0(lambda: self._write_entries(missing, sums))  # noqa: B023
                tell(start + len(samples))
        world.run_on_rank0(self._mark_complete)

    def load(self) -> None:
        """Reads all records into memory, so that no step depends on the cache's file system."""
        with contextlib.suppress(FileNotFoundError):  # `of` then reports it as damaged
            self._entries = self._path.read_bytes()

    def get_log_probs(self, samples: Sequence[int]) -> torch.Tensor:
        """Row 0 is the chosen completions and row 1 the rejected ones."""
        records = [self._entries[n * _ENTRY_BYTES : (n + 1) * _ENTRY_BYTES] for n in samples]
        if not all(map(_is_valid, records, samples)):
            self._progress_path.unlink(missing_ok=True)
            raise FileNotFoundError(
                f"{self._path} is damaged, and will be computed again at the next start"
            )
        sums = [_LOG_PROB_SUMS.unpack_from(record) for record in records]
        return torch.tensor(sums).T.contiguous()  # NCCL would refuse what is made in its image

    def _find_missing(self, samples: list[int]) -> list[int]:
        with contextlib.suppress(FileNotFoundError), self._path.open("rb") as file:
            records = {n: os.pread(file.fileno(), _ENTRY_BYTES, n * _ENTRY_BYTES) for n in samples}
            return [n for n in samples if not _is_valid(records[n], n)]
        return samples

    def _write_entries(self, samples: list[int], sums: torch.Tensor) -> None:
        if bad := [n for n, own in zip(samples, sums.T, strict=True) if not own.isfinite().all()]:
            raise RunError(
                f"the first weights give no finite score for {self.dataset.describe_samples(bad)}"
            )
        with explain_write_errors(self._path):
            self.directory.mkdir(parents=True, exist_ok=True)
            with open(os.open(self._path, os.O_RDWR | os.O_CREAT, 0o666), "wb") as file:
                for sample, own in zip(samples, sums.T.tolist(), strict=True):
                    record = _with_checksum(_LOG_PROB_SUMS.pack(*own), sample)
                    os.pwrite(file.fileno(), record, sample * _ENTRY_BYTES)

    def _mark_complete(self) -> None:
        with files.atomic_write(self._progress_path) as note, self._path.open("rb") as file:
            os.fsync(file.fileno())
            note.write(b"%d %d" % (self.sample_range.count, os.fstat(file.fileno()).st_size))


def _is_valid(record: bytes, sample: int) -> bool:
    return record == _with_checksum(record[: _LOG_PROB_SUMS.size], sample)


def _with_checksum(sums: bytes, sample: int) -> bytes:
    return sums + xxhash.xxh3_64_digest(sums, seed=sample)
