"""Caches the reference model's log-probabilities, so that no second model stays in memory.

The file `sums` has an entry with a checksum for each sample id. An entry that is missing or torn
fails its checksum, and is computed again. A marker file, `done-ORDER`, says how many samples of
one sample order are complete.
"""

import contextlib
import functools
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
_CHECKSUM_BYTES = 8
_ENTRY_BYTES = _LOG_PROB_SUMS.size + _CHECKSUM_BYTES


@dataclass(frozen=True)
class SampleRange:
    """The first `count` samples of an order."""

    order_key: str
    sample_at: Callable[[int], int]
    count: int


class ReferenceCache:
    """A data set, and the reference scores of the samples that a run uses."""

    def __init__(
        self,
        dataset: PairDataset,
        sample_range: SampleRange,
        cache_dir: Path,
        label: str,
        key: object,
    ) -> None:
        """`key` must cover everything that the scores depend on, apart from the data."""
        self.dataset = dataset
        self.sample_range = sample_range
        prefix = re.sub(r"[^\w.-]", "_", label)
        self.directory = cache_dir / f"{prefix}-{files.hash_values(key, dataset.summary.digest)}"
        self._path = self.directory / "sums"
        self._marker_path = self.directory / f"done-{sample_range.order_key}"
        self._entries = b""

    def is_complete(self) -> bool:
        with contextlib.suppress(OSError, ValueError):
            count, size = map(int, self._marker_path.read_text().split())
            return count >= self.sample_range.count and self._path.stat().st_size >= size
        return False

    def compute(
        self,
        score: Callable[[Sequence[int]], torch.Tensor],
        samples_per_write: int,
        ranks: StartupCollectives,
        on_progress: Callable[[int], None],
    ) -> None:
        """Collective. Scores the missing samples. `score` must return all sums on every rank."""
        count = self.sample_range.count
        for start in range(0, count, samples_per_write):
            end = min(start + samples_per_write, count)
            samples = [self.sample_range.sample_at(position) for position in range(start, end)]
            if missing := ranks.run_on_rank0(functools.partial(self._find_missing, samples)):
                sums = score(missing)
                ranks.run_on_rank0(functools.partial(self._write_entries, missing, sums))
                on_progress(end)
        ranks.run_on_rank0(self._mark_complete)

    def load(self) -> None:
        """Reads all entries into memory, so that no step depends on the cache's file system."""
        # A missing file needs no error here, because `get_log_probs` reports it as corrupt.
        with contextlib.suppress(FileNotFoundError):
            self._entries = self._path.read_bytes()

    def get_log_probs(self, samples: Sequence[int]) -> torch.Tensor:
        """Returns the chosen completions' sums in row 0, and the rejected ones' in row 1."""
        entries = [self._entries[n * _ENTRY_BYTES : (n + 1) * _ENTRY_BYTES] for n in samples]
        if not all(map(_is_valid, entries, samples)):
            self._marker_path.unlink(missing_ok=True)
            # A RunError would end the job, but a restart fixes this problem.
            raise FileNotFoundError(
                f"{self._path} is corrupt, and will be computed again at the next start"
            )
        sums = [_LOG_PROB_SUMS.unpack_from(entry) for entry in entries]
        # zeros_like copies the strides of this tensor, and NCCL needs contiguous tensors.
        return torch.tensor(sums).T.contiguous()

    def _find_missing(self, samples: list[int]) -> list[int]:
        with contextlib.suppress(FileNotFoundError), self._path.open("rb") as file:
            entries = {n: os.pread(file.fileno(), _ENTRY_BYTES, n * _ENTRY_BYTES) for n in samples}
            return [sample for sample in samples if not _is_valid(entries[sample], sample)]
        return samples

    def _write_entries(self, samples: list[int], sums: torch.Tensor) -> None:
        is_finite = sums.isfinite().all(0).tolist()
        if bad := [sample for sample, finite in zip(samples, is_finite, strict=True) if not finite]:
            raise RunError(
                f"the initial weights give no finite score for {self.dataset.describe_samples(bad)}"
                ": check the weights and the data"
            )
        with explain_write_errors(self._path):
            self.directory.mkdir(parents=True, exist_ok=True)
            with open(os.open(self._path, os.O_RDWR | os.O_CREAT, 0o666), "wb") as file:
                for sample, pair_sums in zip(samples, sums.T.tolist(), strict=True):
                    entry = _with_checksum(_LOG_PROB_SUMS.pack(*pair_sums), sample)
                    os.pwrite(file.fileno(), entry, sample * _ENTRY_BYTES)

    def _mark_complete(self) -> None:
        with files.atomic_write(self._marker_path) as marker, self._path.open("rb") as file:
            os.fsync(file.fileno())
            marker.write(b"%d %d" % (self.sample_range.count, os.fstat(file.fileno()).st_size))


def _is_valid(entry: bytes, sample: int) -> bool:
    return entry == _with_checksum(entry[: _LOG_PROB_SUMS.size], sample)


def _with_checksum(sums: bytes, sample: int) -> bytes:
    return sums + xxhash.xxh3_64_digest(sums, seed=sample)
