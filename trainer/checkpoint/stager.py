"""Copies the live tensors into a snapshot buffer. A copy from a GPU does not block the host."""

import contextlib
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor

import torch
from torch.optim import Optimizer

from elasticd.trainer.checkpoint.snapshot_format import MappedBuffer, SnapshotPayload

_COPY_TIMEOUT_S = 3600.0


class Stager:
    def __init__(self, optimizers: Iterable[Optimizer], overlap: bool = False) -> None:
        """By default the GPU finishes the copy before it runs any later kernel.

        With `overlap`, the copy of the weights may run until the next step of one of `optimizers`.
        That is correct only if no other code, such as `Embedding(max_norm)`, changes a weight.
        """
        self._optimizers = list(optimizers) if overlap else []
        self._hook_cleanup = contextlib.ExitStack()
        self._device: torch.device | None = None
        self._stream: torch.cuda.Stream | None = None
        self._weights_copied: torch.cuda.Event | None = None
        self._executor = ThreadPoolExecutor(1, "snapshot-copy")
        self._in_flight: Future[None] | None = None
        self._pinned_addresses: dict[MappedBuffer, int] = {}

    @property
    def is_async(self) -> bool:
        return self._stream is not None

    def detect_device(self, payload: SnapshotPayload) -> None:
        """Switches to asynchronous copies if the payload has a tensor on a GPU."""
        device = next((tensor.device for tensor in payload.tensors if tensor.is_cuda), None)
        if device and self._stream is None:
            self._device = device
            self._stream = torch.cuda.Stream(device)
            for optimizer in self._optimizers:
                hook = optimizer.register_step_pre_hook(lambda *_: self._wait_for_weight_copy())
                self._hook_cleanup.callback(hook.remove)

    def pin(self, buffer: MappedBuffer) -> None:
        """Page-locks a buffer, which is slow. If that fails, copies into it block the host."""
        if self._device:
            address = torch.frombuffer(buffer.memory, dtype=torch.uint8).data_ptr()
            with torch.cuda.device(self._device):
                status = torch.cuda.cudart().cudaHostRegister(address, len(buffer.memory), 0)
            if int(status) == 0:
                self._pinned_addresses[buffer] = address

    def unpin(self, buffer: MappedBuffer) -> None:
        if (address := self._pinned_addresses.pop(buffer, None)) is not None:
            self.wait()
            torch.cuda.cudart().cudaHostUnregister(address)

    def stage(
        self, payload: SnapshotPayload, buffer: MappedBuffer, on_done: Callable[[], None]
    ) -> None:
        """Copies `payload` and then calls `on_done`: for a GPU, later and from another thread."""
        copies = zip(buffer.prepare(payload), payload.tensors, payload.layout.items, strict=True)
        non_weights: list[tuple[torch.Tensor, torch.Tensor]] = []
        weights: list[tuple[torch.Tensor, torch.Tensor]] = []
        with torch.no_grad():
            for target, source, item in copies:
                if source.device == self._device:
                    (weights if item.is_weight else non_weights).append((target, source))
                else:
                    target.copy_(source)
            if self._stream is None:
                on_done()
                return
            training_stream = torch.cuda.current_stream(self._device)
            self._stream.wait_stream(training_stream)
            with torch.cuda.stream(self._stream):
                for target, source in non_weights:
                    target.copy_(source, non_blocking=True)
                # Even with `overlap`, wait for these: a forward pass may change a module's buffers.
                training_stream.wait_event(self._stream.record_event())
                for target, source in weights:
                    target.copy_(source, non_blocking=True)
                copied = self._stream.record_event(torch.cuda.Event(blocking=True))
                self._weights_copied = copied
        if not self._optimizers:
            self._wait_for_weight_copy()

        def finish_when_copied() -> None:
            copied.synchronize()
            payload.tensors.clear()  # these references kept the allocator from reusing the memory
            on_done()

        self._in_flight = self._executor.submit(finish_when_copied)

    def wait(self) -> None:
        """Waits for an asynchronous copy and its `on_done`."""
        if self._in_flight:
            self._in_flight.result(_COPY_TIMEOUT_S)

    def close(self) -> None:
        self._hook_cleanup.close()
        self._executor.shutdown(wait=False)
        with contextlib.suppress(RuntimeError):  # a GPU failure is reported elsewhere
            for buffer in list(self._pinned_addresses):
                self.unpin(buffer)

    def _wait_for_weight_copy(self) -> None:
        if self._weights_copied:
            torch.cuda.current_stream(self._device).wait_event(self._weights_copied)
