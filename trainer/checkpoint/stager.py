"""Copies the live tensors into a snapshot buffer, and times how long that stalls training.

On a GPU, the host waits for the script's streams, copies, and waits for the copy. The script cannot
enqueue anything meanwhile, so no later change can tear the snapshot. gpu/streams.py has the limits
of that first wait. A hook on the optimizer would miss a CUDA graph or a write outside it.
"""

import contextlib
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from typing import NamedTuple

import torch
from torch.optim import Optimizer

from elasticd.trainer.checkpoint.gpu import cuda, pinning
from elasticd.trainer.checkpoint.gpu.aborts import AbortCheck
from elasticd.trainer.checkpoint.gpu.overlap import OverlappedCopier
from elasticd.trainer.checkpoint.gpu.streams import StreamWaiter
from elasticd.trainer.checkpoint.snapshot_format import MappedBuffer, SnapshotPayload
from elasticd.trainer.client import interrupt


class _StagedTensor(NamedTuple):
    target: torch.Tensor
    source: torch.Tensor
    start: int  # of the target, in the buffer
    is_weight: bool


class Stager:
    def __init__(self, optimizers: Iterable[Optimizer], overlap: bool = False) -> None:
        """With `overlap`, a GPU may copy the weights until the next step of one of `optimizers`."""
        self._overlap_optimizers = list(optimizers) if overlap else []
        self._overlapped: OverlappedCopier | None = None
        self._mapper = pinning.BufferMapper()
        self._stream_waiter = StreamWaiter()
        self._abort_check = AbortCheck()
        self._devices: list[cuda.CudaDevice] = []  # the GPUs that have held a tensor of the state
        self._script_wait_s = 0.0
        self.last_copy_s = 0.0

    def host_clock(self) -> float:
        """Returns a time in seconds that stands still while the host waits for the script's work.

        The host runs ahead of a GPU. Waiting for it to finish the step does not stall training.
        """
        return time.monotonic() - self._script_wait_s

    def device_stalled_s(self) -> float:
        """Returns the total time for which copies have stalled the GPU but not the host."""
        return self._overlapped.stalled_s() if self._overlapped else 0.0

    def collect(self, build_payload: Callable[[], SnapshotPayload]) -> SnapshotPayload:
        """Builds the payload once the GPUs are idle, since a `state_dict` may read its tensors."""
        if not self._may_overlap:
            self._wait_for_current_streams()
            # Training would not have waited for the other streams, so this counts as a stall.
            self._stream_waiter.wait(self._devices)
        self._abort_check.raise_if_aborted()
        payload = build_payload()
        devices = dict.fromkeys(filter(None, map(cuda.device_of, payload.tensors)))
        if new_devices := [device for device in devices if device not in self._devices]:
            self._devices += new_devices
            return self.collect(build_payload)
        return payload

    def map_buffer(self, fd: int, warn: Callable[[str], None]) -> Future[MappedBuffer]:
        """Maps a buffer, and pins it if `collect` has found a GPU. See `BufferMapper.map`."""
        return self._mapper.map(fd, next(iter(self._devices), None), warn)

    def release_buffers(self) -> None:
        self.wait()
        self._mapper.release_all()

    @torch.no_grad()
    def stage(
        self, payload: SnapshotPayload, buffer: MappedBuffer, on_done: Callable[[], None]
    ) -> None:
        """Copies what `collect` has returned, and then calls `on_done`.

        If the copy overlaps training, that call comes later and from another thread.
        """
        overlaps = self._may_overlap and buffer.is_pinned
        if not overlaps:
            self._wait_for_current_streams()  # a `state_dict` may be copying to the host
        began = time.monotonic()
        layout = payload.layout
        by_device: dict[cuda.CudaDevice, list[_StagedTensor]] = defaultdict(list)
        targets = buffer.prepare(payload)
        for index, (target, source) in enumerate(zip(targets, payload.tensors, strict=True)):
            if device := cuda.device_of(source):
                start, is_weight = layout.chunks[index].span.start, layout.items[index].is_weight
                by_device[device].append(_StagedTensor(target, source, start, is_weight))
            else:
                target.copy_(source)
        if overlaps:
            self._start_overlapped(by_device[self._devices[0]], on_done)
            return
        copied = []
        for device, tensors in by_device.items():
            device.enqueue_copies(_split_copies(tensors), device.current_stream())
            copied.append(device.record_event(device.current_stream()))
        for event in copied:
            event.synchronize()
        self.last_copy_s = time.monotonic() - began
        self._abort_check.raise_if_aborted()
        on_done()

    def wait(self) -> None:
        """Waits for a copy that overlaps training, and for its `on_done`."""
        if self._overlapped:
            self._overlapped.wait()

    def close(self) -> None:
        if self._overlapped:
            self._overlapped.close()
        with contextlib.suppress(RuntimeError):  # a GPU fault is reported elsewhere
            self.wait()
        self._mapper.close()
        self._abort_check.close()

    @property
    def _may_overlap(self) -> bool:
        return bool(self._overlap_optimizers) and len(self._devices) == 1

    def _wait_for_current_streams(self) -> None:
        began = time.monotonic()
        for device in self._devices:
            device.record_event(device.current_stream()).synchronize()
        self._script_wait_s += time.monotonic() - began

    def _start_overlapped(self, tensors: list[_StagedTensor], on_done: Callable[[], None]) -> None:
        def finish(copy_s: float) -> None:
            tensors.clear()  # these references kept the allocator from reusing the memory
            self.last_copy_s = copy_s
            with contextlib.suppress(interrupt.RestartInterrupt):  # the main thread gets its own
                self._abort_check.raise_if_aborted()
                on_done()

        if self._overlapped is None:
            self._overlapped = OverlappedCopier(self._devices[0], self._overlap_optimizers)
        non_weights = _split_copies(tensor for tensor in tensors if not tensor.is_weight)
        weights = _split_copies(tensor for tensor in tensors if tensor.is_weight)
        self._overlapped.start(non_weights, weights, finish)


def _split_copies(tensors: Iterable[_StagedTensor]) -> Iterator[cuda.TensorCopy]:
    """Yields lazily, so that at most one non-contiguous tensor has a temporary copy on the GPU."""
    for tensor in tensors:
        yield from pinning.split_at_chunks(tensor.target, tensor.source, tensor.start)
