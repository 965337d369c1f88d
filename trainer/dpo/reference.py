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
from elasticd.trainer.dpo.data import Pairs
from elasticd.trainer.dpo.errors import RunError, writing
from elasticd.trainer.dpo.ranks import Ranks

_SUMS = struct.Struct("<ff")
_RECORD_BYTES = _SUMS.size + 8


@dataclass(frozen=True)
class Need:
    """The first so many samples of an order."""

    order: str
    sample_at: Callable[[int], int]
    count: int


class Reference:
    def __init__(self, pairs: Pairs, need: Need, cache: Path, label: str, origin: object) -> None:
        """`origin` has all that the values depend on, but for the data."""
        self.pairs, self.need = pairs, need
        name = re.sub(r"[^\w.-]", "_", label)
        self.folder = cache / f"{name}-{files.digest_of(origin, pairs.summary.digest)}"
        self._path, self._note = self.folder / "sums", self.folder / f"done-{need.order}"
        self._records = b""

    def is_complete(self) -> bool:
        with contextlib.suppress(OSError, ValueError):
            count, size = map(int, self._note.read_text().split())
            return count >= self.need.count and self._path.stat().st_size >= size
        return False

    def compute(
        self,
        score: Callable[[Sequence[int]], torch.Tensor],
        at_once: int,
        world: Ranks,
        tell: Callable[[int], None],
    ) -> None:
        """Collective. `score` shares samples out over the ranks, and gives each rank all sums."""
        for start in range(0, self.need.count, at_once):
            samples = [
                *map(self.need.sample_at, range(start, min(start + at_once, self.need.count)))
            ]
            if missing := world.on_first(lambda: self._missing(samples)):  # noqa: B023
                sums = score(missing)
                world.on_first(lambda: self._store(missing, sums))  # noqa: B023
                tell(start + len(samples))
        world.on_first(self._finish)

    def load(self) -> None:
        """Reads all records into memory, so that no step depends on the cache's file system."""
        with contextlib.suppress(FileNotFoundError):  # `of` then reports it as damaged
            self._records = self._path.read_bytes()

    def of(self, samples: Sequence[int]) -> torch.Tensor:
        """Row 0 is the chosen completions and row 1 the rejected ones."""
        records = [self._records[n * _RECORD_BYTES : (n + 1) * _RECORD_BYTES] for n in samples]
        if not all(map(_is_valid, records, samples)):
            self._note.unlink(missing_ok=True)
            raise FileNotFoundError(
                f"{self._path} is damaged, and will be computed again at the next start"
            )
        sums = [_SUMS.unpack_from(record) for record in records]
        return torch.tensor(sums).T.contiguous()  # NCCL would refuse what is made in its image

    def _missing(self, samples: list[int]) -> list[int]:
        with contextlib.suppress(FileNotFoundError), self._path.open("rb") as file:
            records = {
                n: os.pread(file.fileno(), _RECORD_BYTES, n * _RECORD_BYTES) for n in samples
            }
            return [n for n in samples if not _is_valid(records[n], n)]
        return samples

    def _store(self, samples: list[int], sums: torch.Tensor) -> None:
        if bad := [n for n, own in zip(samples, sums.T, strict=True) if not own.isfinite().all()]:
            raise RunError(f"the first weights give no finite score for {self.pairs.name(bad)}")
        with writing(self._path):
            self.folder.mkdir(parents=True, exist_ok=True)
            with open(os.open(self._path, os.O_RDWR | os.O_CREAT, 0o666), "wb") as file:
                for sample, own in zip(samples, sums.T.tolist(), strict=True):
                    record = _signed(_SUMS.pack(*own), sample)
                    os.pwrite(file.fileno(), record, sample * _RECORD_BYTES)

    def _finish(self) -> None:
        with files.replacing(self._note) as note, self._path.open("rb") as file:
            os.fsync(file.fileno())
            note.write(b"%d %d" % (self.need.count, os.fstat(file.fileno()).st_size))


def _is_valid(record: bytes, sample: int) -> bool:
    return record == _signed(record[: _SUMS.size], sample)


def _signed(sums: bytes, sample: int) -> bytes:
    return sums + xxhash.xxh3_64_digest(sums, seed=sample)
