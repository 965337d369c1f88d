"""Keeps the fork server from holding GPUs open, which would make their reset fail.

An import that calls `torch.cuda.is_available()` or counts the GPUs initializes NVML, and nothing
shuts it down again.
"""

from __future__ import annotations

import ctypes
import os

_MAX_REFERENCES = 10_000


class NvmlReferences:
    """The `nvmlInit` calls that the preloaded imports have made. NVML counts them."""

    def __init__(self) -> None:
        self._released_count = 0

    def release(self) -> bool:
        """Shuts NVML down, as often as it was initialized, and returns whether it was."""
        nvml = _find_loaded_library()
        if nvml is None:
            return False
        # A surplus `nvmlShutdown` may succeed too, so a query has to show whether NVML is still up.
        while (
            self._released_count < _MAX_REFERENCES
            and nvml.nvmlDeviceGetCount_v2(ctypes.byref(ctypes.c_uint())) == 0
            and nvml.nvmlShutdown() == 0
        ):
            self._released_count += 1
        return self._released_count > 0

    def restore(self) -> None:
        """Undoes `release`, since a module may rely on the initialization that its import made."""
        if self._released_count and (nvml := _find_loaded_library()):
            for _ in range(self._released_count):
                nvml.nvmlInit_v2()
        self._released_count = 0


def _find_loaded_library() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL("libnvidia-ml.so.1", mode=os.RTLD_NOLOAD)
    except OSError:
        return None
