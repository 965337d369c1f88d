"""Allocates a buffer's pages, and maps one window of a buffer at a time.

The OOM killer counts mapped pages as memory of the process, so no mapping outlasts its window.
Mapping a window of ordinary pages takes as long as hashing it. With huge pages it costs almost
nothing, so a buffer gets those where the kernel can provide them.
"""

import ctypes
import errno
import mmap
import os
import time
from collections.abc import Callable, Iterator

ByteRange = tuple[int, int]  # a start and a length
# Called with the number of bytes just processed. Raises an exception to cancel the work.
ProgressCallback = Callable[[int], None]

WINDOW_BYTES = 128 << 20
_ALLOCATION_STEP_BYTES = 32 << 20
_HUGE_PAGE_BYTES = 2 << 20
_MAP_FIXED = 0x10
_MADV_COLLAPSE = 25  # since Linux 6.1; it works even if huge pages are not enabled for memfds
# On a fragmented host, the kernel compacts memory to make huge pages. An allocation stops asking
# for them once it has fallen this far behind this rate, in bytes a second.
_MIN_COLLAPSE_RATE = 500e6
_COLLAPSE_GRACE_S = 1.0

_libc = ctypes.CDLL(None, use_errno=True)
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
_libc.mmap.restype = ctypes.c_ssize_t


def split_range(start: int, length: int, step: int) -> Iterator[ByteRange]:
    """Yields the pieces of a range, each of at most `step` bytes."""
    end = start + length
    return ((offset, min(step, end - offset)) for offset in range(start, end, step))


def map_window(fd: int, start: int, length: int, flags: int = mmap.MAP_POPULATE) -> memoryview:
    """Maps a range of a file. It is unmapped when the last view of it is deleted.

    The address is aligned as huge pages require, which Python's `mmap` cannot be asked to do.
    """
    if os.fstat(fd).st_size < start + length:
        raise OSError(f"the buffer has fewer than {start + length} bytes")
    skipped = start % mmap.PAGESIZE
    offset, size = start - skipped, skipped + length
    reserved = memoryview(mmap.mmap(-1, size + _HUGE_PAGE_BYTES, flags=mmap.MAP_PRIVATE))
    padding = (offset - _address(reserved)) % _HUGE_PAGE_BYTES
    window = reserved[padding : padding + size]
    protection = mmap.PROT_READ | mmap.PROT_WRITE
    flags |= mmap.MAP_SHARED | _MAP_FIXED
    if _libc.mmap(_address(window), size, protection, flags, fd, offset) == -1:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number))
    return window[skipped:]


def allocate(fd: int, size: int, on_progress: ProgressCallback) -> None:
    """Reserves all pages of a file, so that filling it cannot fail. Raises OSError."""
    os.ftruncate(fd, size)
    began = time.monotonic()
    wants_huge_pages = True
    for start, length in split_range(0, size, _ALLOCATION_STEP_BYTES):
        is_late = time.monotonic() > began + _COLLAPSE_GRACE_S + start / _MIN_COLLAPSE_RATE
        wants_huge_pages = wants_huge_pages and not is_late and _try_huge_pages(fd, start, length)
        os.posix_fallocate(fd, start, length)
        on_progress(length)


def _try_huge_pages(fd: int, start: int, length: int) -> bool:
    """Fills an empty range with huge pages, and returns whether to ask for more.

    The kernel refuses if it lacks the feature, if the file is not in memory, if the cgroup is full,
    or if compaction has failed. Each further attempt would then reclaim and compact in vain.
    """
    length -= length % _HUGE_PAGE_BYTES
    if not length:
        return False
    for offset in range(start, start + length, _HUGE_PAGE_BYTES):
        os.posix_fallocate(fd, offset, 1)  # the kernel does not collapse a range without any page
    window = map_window(fd, start, length, flags=0)
    result = _libc.madvise(_address(window), length, _MADV_COLLAPSE)  # mmap.madvise holds the GIL
    return result == 0 or ctypes.get_errno() == errno.EAGAIN  # which means that one page was busy


def _address(view: memoryview) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(view))
