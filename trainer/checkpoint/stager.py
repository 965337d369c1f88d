"""Copies the live tensors into a slot. From a GPU, the host does not wait for the copy."""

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

        With `overlap`, weights are copied until the next step of one of `optimizers`. That is
        correct only if nothing else changes a weight, which `Embedding(max_norm)` does, for one.
        """
        self._optimizers = list(optimizers) if overlap else []
        self._hook_cleanup = contextlib.ExitStack()
        self._device: torch.device | None = None
        self._stream: torch.cuda.Stream | None = None
        self._weights_copied: torch.cuda.Event | None = None
        self._executor = ThreadPoolExecutor(1, "snapshot-copy")
        self._in_flight: Future[None] | None = None
        self._pinned_addresses: dict[MappedBuffer, int] = {}  # with its address

    @property
    def is_async(self) -> bool:
        return self._stream is not None

    def detect_device(self, contents: SnapshotPayload) -> None:
        """Learns from the first state whether there is a GPU."""
        device = next((tensor.device for tensor in contents.tensors if tensor.is_cuda), None)
        if device and self._stream is None:
            self._device, self._stream = device, torch.cuda.Stream(device)
            for optimizer in self._optimizers:
                hook = optimizer.register_step_pre_hook(lambda *_: self._wait_for_weight_copy())
                self._hook_cleanup.callback(hook.remove)

    def pin(self, slot: MappedBuffer) -> None:
        """Slow, so it belongs in the background. If it fails, copies work, but block."""
        if self._device:
            address = torch.frombuffer(slot.memory, dtype=torch.uint8).data_ptr()
            with torch.cuda.device(self._device):
                if not int(torch.cuda.cudart().cudaHostRegister(address, len(slot.memory), 0)):
                    self._pinned_addresses[slot] = address

    def unpin(self, slot: MappedBuffer) -> None:
        if (address := self._pinned_addresses.pop(slot, None)) is not None:
            self.wait()
            torch.cuda.cudart().cudaHostUnregister(address)

    def stage(
        self, contents: SnapshotPayload, slot: MappedBuffer, on_done: Callable[[], None]
    ) -> None:
        """`publish` is called once the slot is whole, perhaps later and from another thread."""
        pairs = zip(slot.prepare(contents), contents.tensors, contents.layout.items, strict=True)
        buffers: list[tuple[torch.Tensor, torch.Tensor]] = []
        weights: list[tuple[torch.Tensor, torch.Tensor]] = []
        with torch.no_grad():
            for target, source, piece in pairs:
                if source.device == self._device:
                    (weights if piece.is_weight else buffers).append((target, source))
                else:
                    target.copy_(source)
            if self._stream is None:
                on_done()
                return
            training = torch.cuda.current_stream(self._device)
            self._stream.wait_stream(training)
            with torch.cuda.stream(self._stream):
                for target, source in buffers:
                    target.copy_(source, non_blocking=True)
                # Even with `overlap`, the next forward pass may change a buffer.
                training.wait_event(self._stream.record_event())
                for target, source in weights:
                    target.copy_(source, non_blocking=True)
                self._weights_copied = copied = self._stream.record_event(
                    torch.cuda.Event(blocking=True)
                )
        if not self._optimizers:
            self._wait_for_weight_copy()

        def publish_when_copied() -> None:
            copied.synchronize()
            contents.tensors.clear()  # until now, their memory was not to be used for others
            on_done()

        self._in_flight = self._executor.submit(publish_when_copied)

    def wait(self) -> None:
        if self._in_flight:
            self._in_flight.result(_COPY_TIMEOUT_S)

    def close(self) -> None:
        self._hook_cleanup.close()
        self._executor.shutdown(wait=False)
        with contextlib.suppress(RuntimeError):  # a broken GPU has its own report
            for slot in list(self._pinned_addresses):
                self.unpin(slot)

    def _wait_for_weight_copy(self) -> None:
        if self._weights_copied:
            torch.cuda.current_stream(self._device).wait_event(self._weights_copied)
