"""Starts the epochs of a `DataLoader`, and resumes a saved one.

An epoch is resumed by starting it again as the saved run did, and going forward to the saved batch
in the cheapest exact way: by the loader's own state, by skipping indices, or by loading the batches
again. The generators are then put back, so training sees none of this.
"""

import contextlib
import copy
import logging
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import msgspec
import torch
from torch.utils.data import IterableDataset, IterDataPipe, MapDataPipe

from elasticd.trainer import torch_private
from elasticd.trainer.client.phases import phase
from elasticd.trainer.data_position import generators, hooks, stateful
from elasticd.trainer.data_position.epoch import EpochRecorder, EpochReplay, RecordedSampler
from elasticd.trainer.data_position.generators import LoaderGenerators
from elasticd.trainer.data_position.iterator import TrackedIterator
from elasticd.trainer.data_position.saved import EpochHistory, LoaderPosition
from elasticd.trainer.data_position.workers import WorkerHooks, WorkerStates

log = logging.getLogger("elasticd")

_PARTS = ("generator", "sampler", "batch_sampler", "dataset", "collate_fn")
_MIN_RESUME_TIMEOUT_S = 1800
_UNKNOWN_BATCH_S = 1.0  # the time allowed for loading a batch, if the saved run has not timed any
# Beyond this many batches, a stream with a shuffle buffer is resumed from its own, inexact state.
MAX_SHUFFLED_REPLAY = 10_000
_NO_BLOCK = contextlib.nullcontext()


class LoaderTracker:
    """Follows one loader. It holds no reference to it, which would keep its workers alive."""

    def __init__(self, loader: Any) -> None:
        self.look_ahead = 0  # the most batches that may have been fetched but not trained on
        self.skips_empty_rest = False  # see `DataPosition.skip_empty_rest`
        self.iterator: weakref.ref[TrackedIterator] | None = None  # the one that was used last
        self.recorder: EpochRecorder | None = None  # of that iterator
        self.pending: LoaderPosition | None = None  # applies to the next iteration
        self.pending_state: Any = None  # the loader's own state at that point
        self.has_state = stateful.has_state(loader)
        self.has_custom_state = self.has_state and not stateful.has_torchdata_state(loader)
        # A subclass with its own iteration may use the sampler and the batches in any way.
        is_datapipe = isinstance(loader.dataset, IterDataPipe | MapDataPipe)
        self._is_standard = not is_datapipe and torch_private.has_standard_iteration(
            hooks.original_class(loader)
        )
        self.is_stream = isinstance(loader.dataset, IterableDataset)
        self._is_torchdata = stateful.is_torchdata_loader(loader)
        self._is_huggingface = self._is_torchdata and stateful.is_huggingface_stream(loader.dataset)
        self._has_shuffle_buffer = self._is_huggingface and stateful.has_shuffle_buffer(
            loader.dataset
        )
        self._parts = {name: getattr(loader, name) for name in _PARTS}
        self._sampler: RecordedSampler | None = None
        self._ignores_state = False  # see `LoaderPosition.ignores_loader_state`
        self._seed_state = b""  # of the generator that has seeded the current workers

    def iterate(self, loader: Any, original_iter: Callable[[], Any]) -> Iterator[Any]:
        return TrackedIterator(self, loader, original_iter)

    def save(self, loader: Any, done: int) -> tuple[LoaderPosition, Any]:
        """Returns the point after `done` batches of this epoch, and the loader's state there."""
        if self.pending:
            return self.pending, self.pending_state
        recorder = self.recorder
        if recorder is None:
            # Before the first iteration, torchdata's `state_dict` would start one.
            is_started = self.has_custom_state or torch_private.has_kept_iterator(loader)
            state = loader.state_dict() if self.has_state and is_started else None
            return LoaderPosition(own_states=LoaderGenerators(self._parts).get_own()), state
        history, recorder.is_saved = recorder.history, True
        mark = recorder.marks[done] if done < history.fetched else None
        state = None
        if self.has_state and not self._ignores_state:
            state = mark.loader_state if mark else loader.state_dict()
        uses_state = self._is_resumed_by(state, done)
        load_from = done if uses_state else self._first_to_load(loader, done, self._ignores_state)
        is_current = load_from == history.fetched
        point = LoaderPosition(
            history=history,
            done=done,
            load_from=load_from,
            is_over=history.is_exhausted and done == history.fetched,
            uses_loader_state=uses_state,
            ignores_loader_state=self._ignores_state,
            worker_states=(recorder if is_current else recorder.marks[load_from]).worker_states,
            own_states=recorder.generators.get_own(),
        )
        if loader.persistent_workers:
            point.persistent_worker_states = recorder.worker_states
            point.persistent_seed_state = self._seed_state
        return point, state if uses_state else None

    def load(self, loader: Any, point: LoaderPosition, state: Any) -> None:
        LoaderGenerators(self._parts).set(point.own_states)
        self.pending, self.pending_state = point, state
        if state is not None and (self.has_custom_state or point.history is None):
            loader.load_state_dict(state)  # the script may read what this restores
        if point.history is None and not point.done:
            self.pending = self.pending_state = self.recorder = None

    def skip(self, loader: Any, batches: int, like: EpochHistory | None) -> None:
        """Makes the next iteration begin at a batch of a new epoch, or of one ordered `like`."""
        history = like and EpochHistory(
            like.start,
            draws={0: like.draws[0]} if 0 in like.draws else {},
            fetched=batches,
            elapsed_s=like.elapsed_s * batches / max(like.fetched, 1),
        )
        own_states = self.pending.own_states if self.pending and like else {}
        is_state_needed = (
            self.is_stream or self.has_custom_state or stateful.has_state(loader.dataset)
        )
        ignores_state = self.has_state and not is_state_needed
        load_from = self._first_to_load(loader, batches, ignores_state)
        self.pending = LoaderPosition(
            history, batches, load_from, ignores_loader_state=ignores_state, own_states=own_states
        )
        self.pending_state = None

    def reset_generators(self) -> None:
        """Undoes what has been drawn from the loader's own generators since the restore."""
        if self.pending:
            states = self.pending.own_states
            keys = states.keys() - generators.epochs_of(states).keys()
            LoaderGenerators(self._parts).set({key: states[key] for key in keys})

    def start_new_epoch(self) -> None:
        if self.pending:
            self.pending = msgspec.structs.replace(self.pending, is_over=True)

    def forget_pending(self, loader: Any) -> None:
        """Makes the next iteration an ordinary first one, with new workers."""
        self._reset_loader(loader, None)
        self.pending = self.pending_state = self.recorder = None

    def _is_resumed_by(self, state: Any, done: int) -> bool:
        """Returns whether the loader's own state is the way to reach the batch `done`."""
        if state is None or self.has_custom_state or not self.is_stream:
            return state is not None
        if self._has_shuffle_buffer and done <= MAX_SHUFFLED_REPLAY:
            return False
        return stateful.includes_dataset(state)

    def _first_to_load(self, loader: Any, done: int, ignores_state: bool) -> int:
        if self.is_stream or (self.has_state and not ignores_state) or not self._is_standard:
            return 0
        # The workers take turns, and each batch must go to the worker that it had.
        return done - done % max(int(loader.num_workers), 1)

    def begin(
        self, loader: Any, original_iter: Callable[[], Any]
    ) -> tuple[EpochRecorder, Iterator[Any], EpochReplay | None]:
        """Starts the next iteration. Also returns what remains to be repeated of a saved one."""
        point, state = self.pending, self.pending_state
        self.pending = self.pending_state = None
        own = LoaderGenerators(self._parts)
        if point is None:
            reuses_workers = _has_persistent_workers(loader)
            self._ignores_state &= reuses_workers
            recorder = self._new_recorder(loader, own, EpochHistory(own.get(), reuses_workers))
            if reuses_workers and self.recorder:
                recorder.worker_states = self.recorder.worker_states
            seed_state = b""
            if reuses_workers and not self._seed_state and self._is_standard and not self.has_state:
                # The workers are older than this tracker, and would report nothing to it.
                torch_private.drop_kept_iterator(loader)
                seed_state = generators.get_torch_state(loader.generator or torch.default_generator)
            with self._hooked(loader, recorder, LoaderPosition(), seed_state):
                return recorder, original_iter(), None
        self._reset_loader(loader, state)
        self._ignores_state = point.ignores_loader_state
        if point.is_over or _has_later_epoch(own, point):
            self._ignores_state &= bool(point.persistent_seed_state)
            return *self._begin_after(loader, original_iter, own, point), None
        return self._resume(loader, original_iter, own, point)

    def _reset_loader(self, loader: Any, state: Any) -> None:
        """Makes the loader forget its iterator, and any state that its trainer has loaded."""
        if self.has_custom_state:  # `load` has given it its state
            return
        torch_private.drop_kept_iterator(loader)
        if self.has_state:
            loader.next_iter_state = None
            loader.load_state_dict(state or {})

    def _begin_after(
        self,
        loader: Any,
        original_iter: Callable[[], Any],
        own: LoaderGenerators,
        at: LoaderPosition,
    ) -> tuple[EpochRecorder, Iterator[Any]]:
        """Begins the epoch that follows a saved one."""
        history = EpochHistory(own.get(), reuses_workers=bool(at.persistent_seed_state))
        recorder = self._new_recorder(loader, own, history)
        recorder.worker_states = at.persistent_worker_states
        if at.uses_loader_state and at.history:
            # The loader applies its state in its next iterator, which the saved run had already.
            # `iter()` would replace a finished iterator at once, while `state_dict()` keeps it.
            is_finished = at.history.is_exhausted and at.done == at.history.fetched
            start_iterator = loader.state_dict if is_finished else original_iter
            with own.preserved(), self._hooked(loader, recorder, at):
                start_iterator()
            history.first_indices = ""
        with self._hooked(loader, recorder, LoaderPosition(), at.persistent_seed_state):
            return recorder, original_iter()

    def _resume(
        self,
        loader: Any,
        original_iter: Callable[[], Any],
        own: LoaderGenerators,
        at: LoaderPosition,
    ) -> tuple[EpochRecorder, Iterator[Any], EpochReplay | None]:
        saved = at.history or EpochHistory(own.get())
        history = msgspec.structs.replace(
            saved, draws=dict(saved.draws), fetched=at.load_from, is_exhausted=False
        )
        recorder = self._new_recorder(loader, own, history)
        recorder.worker_states = at.worker_states
        replay = EpochReplay(recorder, saved) if at.history else None
        self._warn_if_inexact(own, at)
        own.set(at.own_states)
        with resuming_phase(at.done, saved.elapsed_s), replay.running() if replay else _NO_BLOCK:
            with self._hooked(loader, recorder, at, at.persistent_seed_state):
                batches = original_iter()
            if self._sampler is not None:
                self._sampler.skip_now()
            with contextlib.suppress(StopIteration):
                while history.fetched < at.done:
                    self.fetch(loader, recorder, batches)
        return recorder, batches, replay

    def _warn_if_inexact(self, own: LoaderGenerators, at: LoaderPosition) -> None:
        if self._has_shuffle_buffer and at.uses_loader_state:
            log.warning(
                "the stream continues without its shuffle buffer, so some samples are missed or "
                "repeated: reading its first %d batches again would take too long",
                at.done,
            )
        now = generators.epochs_of(own.get_own())
        for key, epoch in generators.epochs_of(at.history.start if at.history else {}).items():
            if now.get(key, epoch) < epoch:
                log.warning(
                    "the data continues in epoch %d, but the script has called set_epoch(%d): keep "
                    "the epoch in a dict in the Checkpointer's state, and start the loop from it",
                    epoch,
                    now[key],
                )
                return

    def fetch(self, loader: Any, recorder: EpochRecorder, batches: Iterator[Any]) -> Any:
        state = copy.deepcopy(loader.state_dict()) if self.has_state and self.look_ahead else None
        is_drawn_here = not loader.num_workers or self._sampler is None
        return recorder.fetch(batches, state, is_drawn_here)

    def _new_recorder(
        self, loader: Any, own: LoaderGenerators, history: EpochHistory
    ) -> EpochRecorder:
        in_flight = loader.num_workers * ((loader.prefetch_factor or 0) + 1)
        return EpochRecorder(history, own, window=self.look_ahead + in_flight + 2)

    @contextlib.contextmanager
    def _hooked(
        self, loader: Any, recorder: EpochRecorder, at: LoaderPosition, seed_state: bytes = b""
    ) -> Iterator[None]:
        """Makes an iterator that is created in the block report to `recorder`, and begin `at`.

        `seed_state` is for starting the persistent workers that a saved run had already.
        """
        parts: dict[str, Any] = {}
        has_workers = _has_persistent_workers(loader)
        if not has_workers:
            parts = self._stand_ins(loader, recorder.worker_states)
        if seed_state and recorder.history.reuses_workers:
            self._seed_state = seed_state
            seeded = torch.Generator((loader.generator or torch.default_generator).device)
            parts["generator"] = generators.set_torch_state(seeded, seed_state)
            if self._sampler is not None and not has_workers:
                self._sampler.ignores_first_iter = True
        elif loader.persistent_workers and not has_workers:
            self._record_seed(loader.generator or torch.default_generator)
        if self._sampler is not None:
            # torchdata discards the indices of the batches that its state has counted.
            self._sampler.prepare(recorder, at.load_from, at.load_from * at.uses_loader_state)
        with hooks.replaced(loader, parts):
            yield

    def _stand_ins(self, loader: Any, worker_states: WorkerStates) -> dict[str, Any]:
        """Returns the parts that a new iterator gets in place of the loader's own."""
        parts: dict[str, Any] = {}
        self._sampler = None
        if not self._is_standard:
            return parts
        name = "sampler" if loader.batch_sampler is None else "batch_sampler"
        sampler = getattr(loader, name)
        skips_itself = self.has_state and not self._ignores_state
        skips_late = self._is_torchdata and stateful.is_lazy_and_stateless(sampler)
        if not self.is_stream and (skips_late or not skips_itself):
            parts[name] = self._sampler = RecordedSampler(sampler, loader.num_workers > 0)
        if self._is_huggingface:
            parts["dataset"] = stateful.HuggingFaceStream(loader.dataset)
        if loader.num_workers:
            workers = WorkerHooks(loader.worker_init_fn, loader.collate_fn, worker_states)
            parts |= {"worker_init_fn": workers.initialize, "collate_fn": workers.collate}
        return parts

    def _record_seed(self, generator: torch.Generator) -> None:
        def record() -> None:
            self._seed_state = generators.get_torch_state(generator)

        record()
        if self._sampler is not None:  # it may draw from the same generator first
            self._sampler.on_first_iter = record


def resuming_phase(batches: int, elapsed_s: float) -> contextlib.AbstractContextManager[None]:
    """Tells the agent that a long skip is no hang. The saved run took `elapsed_s` to get there."""
    timeout_s = _MIN_RESUME_TIMEOUT_S + 2 * (elapsed_s or batches * _UNKNOWN_BATCH_S)
    return phase(f"going to batch {batches} of the epoch", timeout_s)


def _has_persistent_workers(loader: Any) -> bool:
    return bool(loader.persistent_workers) and torch_private.has_kept_iterator(loader)


def _has_later_epoch(own: LoaderGenerators, point: LoaderPosition) -> bool:
    """Returns whether the script has called `set_epoch` with a later epoch since the restore."""
    now = generators.epochs_of(own.get_own())
    saved = generators.epochs_of(point.own_states)
    return any(now.get(key, epoch) > epoch for key, epoch in saved.items())
