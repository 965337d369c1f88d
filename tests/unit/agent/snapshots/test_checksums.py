import ctypes
import errno
import os

import numpy as np
import pytest
import xxhash

from elasticd.agent.files import create_memfd
from elasticd.agent.snapshots import checksums
from elasticd.agent.snapshots.data_process import memory

MASKS = {"f2": 0x7C00, "f4": 0xFF << 23, "f8": 0x7FF << 52}


def append(tmp_path, content, float_ranges):
    with (tmp_path / "shard").open("w+b", buffering=0) as file:
        file.write(content)
        is_finite = checksums.append_checksums(file.fileno(), len(content), float_ranges)
        return is_finite, os.pread(file.fileno(), 4096, len(content))


def test_the_checksums_are_those_of_release_0_1_0(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "WINDOW_BYTES", 1 << 22)
    content = np.random.default_rng(0).bytes(5_000_001)
    blocks = [content[start : start + (1 << 18)] for start in range(0, len(content), 1 << 18)]
    assert append(tmp_path, content, [])[1] == b"".join(map(xxhash.xxh3_64_digest, blocks))


@pytest.mark.parametrize("dtype", MASKS)
@pytest.mark.parametrize("count", [1, 1001])
def test_every_float_in_a_range_is_tested_and_no_other(tmp_path, monkeypatch, dtype, count):
    monkeypatch.setattr(checksums, "_CHUNK_BYTES", 512)

    def is_finite(floats):
        ranges = [[64, floats.nbytes, floats.itemsize, MASKS[dtype]]]
        return append(tmp_path, b"\xff" * 64 + floats.tobytes() + b"\xff" * 64, ranges)[0]

    largest = np.full(count, np.finfo(dtype).max, dtype)
    largest[::2] = 1.5  # together, the two values set all bits of the exponent
    assert is_finite(largest)
    for index, value in (0, np.inf), (count // 2, np.nan), (-1, -np.inf):
        floats = np.zeros(count, dtype)
        floats[index] = value
        assert not is_finite(floats)


@pytest.mark.parametrize(("error", "attempts"), [(errno.ENOMEM, 1), (errno.EAGAIN, 2)])
def test_a_refusal_of_huge_pages_ends_the_requests_but_not_the_allocation(
    monkeypatch, error, attempts
):
    lengths = []

    def refuse(address, length, advice):
        lengths.append(length)
        ctypes.set_errno(error)
        return -1

    monkeypatch.setattr(memory._libc, "madvise", refuse)
    monkeypatch.setattr(memory, "_ALLOCATION_STEP_BYTES", 2 << 20)
    monkeypatch.setattr(memory, "_COLLAPSE_GRACE_S", 600)
    with open(create_memfd("buffer"), "rb") as file:
        memory.allocate(file.fileno(), 5 << 20, lambda _: None)
        assert os.fstat(file.fileno()).st_blocks * 512 >= 5 << 20
    assert lengths == [2 << 20] * attempts
