"""Block checksums of a snapshot's bytes, and the test that its weights are finite.

The agent treats a shard as opaque bytes, followed by one checksum for each block. Functions that
read a shard are blocking, but release the GIL.

elasticd has three kinds of checksum. They answer different questions, and all three are stored:

- Block checksums (here; XXH3-64 of each 256 KiB) let a rank verify just the ranges that it reads
  from a snapshot, which may be on another node.
- File checksums (`trainer/checkpoint/storage/disk_format.py`; XXH3-128) verify a checkpoint on
  disk. Its files are in DCP's format, so their bytes differ from the snapshot's.
- Tensor digests (`trainer/checkpoint/sharding/replication.py`) do not detect corruption. They
  compare values between ranks, to check that a tensor saved only once is the same on all.
"""

import math
import os
from collections.abc import Iterable, Sequence

import xxhash

from elasticd.agent.snapshots.data_process import memory

BLOCK_BYTES = 1 << 18
CHECKSUM_BYTES = 8
_CHUNK_BYTES = 4 << 20  # stays in the CPU's cache between the test of its floats and its hashes


def checksums_size(size: int) -> int:
    return _count_blocks(size) * CHECKSUM_BYTES


def size_with_checksums(size: int) -> int:
    return size + checksums_size(size)


def block_indices(ranges: Iterable[Sequence[int]]) -> set[int]:
    """Returns the indices of the blocks that the ranges touch. A range is a start and a length."""
    return {
        index
        for start, length in ranges
        if length
        for index in range(start // BLOCK_BYTES, _count_blocks(start + length))
    }


def block_checksum(block: memoryview) -> bytes:
    return xxhash.xxh3_64(block).digest()


def append_checksums(
    fd: int, size: int, float_ranges: Sequence[Sequence[int]], part: memory.ByteRange | None = None
) -> bool:
    """Writes the checksums after the first `size` bytes, and returns whether all floats are finite.

    A float range is a start, a length, the size of one float, and the bit mask of its exponent.
    `part` limits the work to a range of whole blocks, so that threads can share a shard.
    """
    is_finite = True
    for offset, count in memory.split_range(*(part or (0, size)), memory.WINDOW_BYTES):
        window = memory.map_window(fd, offset, count)
        has_floats = any(
            start < offset + count and offset < start + length for start, length, *_ in float_ranges
        )
        chunk_bytes = _CHUNK_BYTES if has_floats else count
        digests = b""
        for chunk_start in range(offset, offset + count, chunk_bytes):
            chunk = window[chunk_start - offset :][:chunk_bytes]
            for start, length, width, mask in float_ranges:
                floats = chunk[max(0, start - chunk_start) : max(0, start + length - chunk_start)]
                is_finite = is_finite and (not floats or _are_finite(floats, width, mask))
            digests += _block_checksums(chunk)
        os.pwrite(fd, digests, size + checksums_size(offset))
    return is_finite


def describe_non_finite(rank: int, step: int) -> str:
    """Returns the message for a shard for which `append_checksums` returned False."""
    return (
        f"rank {rank}'s weights are not finite at step {step}. The last good step is kept. If such "
        "values are intended, pass check_finite=False"
    )


def is_intact(fd: int, size: int, on_progress: memory.ProgressCallback = lambda _: None) -> bool:
    """Returns whether all checksums are right. Raises OSError if the shard cannot be read."""
    scratch = memoryview(bytearray(min(size, _CHUNK_BYTES)))
    for start, length in memory.split_range(0, size, _CHUNK_BYTES):
        # Through a mapping, an unreadable file would end the process with SIGBUS.
        chunk = scratch[: os.preadv(fd, [scratch[:length]], start)]
        stored = os.pread(fd, checksums_size(length), size + checksums_size(start))
        if len(chunk) < length or _block_checksums(chunk) != stored:
            return False
        on_progress(length)
    return True


def _count_blocks(size: int) -> int:
    return (size + BLOCK_BYTES - 1) // BLOCK_BYTES


def _block_checksums(data: memoryview) -> bytes:
    """Joins the `block_checksum` of each block.

    No Python code runs between two hashes, so that threads seldom wait for the GIL.
    """
    blocks = [data[start : start + BLOCK_BYTES] for start in range(0, len(data), BLOCK_BYTES)]
    return b"".join(map(xxhash.xxh3_64.digest, map(xxhash.xxh3_64, blocks)))


def _are_finite(data: memoryview, width: int, mask: int) -> bool:
    """Returns whether no float has all exponent bits set, which would mean infinity or NaN.

    The exact test takes as long as the checksums. It runs only if a quicker one is inconclusive.
    """
    import numpy as np  # imported here, because the agent's own process does not need it

    bits = np.frombuffer(data, f"u{width}")
    if width >= 4:
        # A sum of products is finite only if all factors are. The halves may overlap.
        floats = bits.view(f"f{width}")
        half = (len(floats) + 1) // 2
        with np.errstate(all="ignore"):
            is_proven = math.isfinite(floats[:half].dot(floats[-half:]))
    else:
        # The highest bit of the exponent is clear in every number between -2 and 2.
        is_proven = int(np.bitwise_or.reduce(bits)) & mask != mask
    return is_proven or bool((bits & mask).max() != mask)
