"""Changes a loader in place, because the script or its trainer keeps its own references to it."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, Protocol, TypeVar

from elasticd.trainer import torch_private

_TRACKER = "_elasticd_tracker"


class IterationTracker(Protocol):
    def iterate(self, loader: Any, original_iter: Callable[[], Any]) -> Iterator[Any]:
        """Returns the iterator for `iter(loader)`."""


TrackerT = TypeVar("TrackerT", bound=IterationTracker)


def track(loader: Any, make_tracker: Callable[[Any], TrackerT]) -> TrackerT:
    """Hands each `iter(loader)` to a tracker, and returns that tracker. A loader has only one.

    Python looks for `__iter__` in the class, so the loader gets a subclass of the same name.
    """
    if _TRACKER not in vars(loader):
        vars(loader)[_TRACKER] = make_tracker(loader)
        # Accelerate's loaders hide `__class__` behind a property.
        vars(object)["__class__"].__set__(loader, _tracked_class(original_class(loader)))
    tracker: TrackerT = vars(loader)[_TRACKER]
    return tracker


def original_class(loader: Any) -> Any:
    return vars(type(loader)).get("_untracked_class", type(loader))


def untracked(loader: Any) -> contextlib.AbstractContextManager[None]:
    """Makes `iter(loader)` bypass its tracker for the block."""
    return replaced(loader, {_TRACKER: None})


@contextlib.contextmanager
def replaced(loader: Any, attributes: dict[str, Any]) -> Iterator[None]:
    """Replaces attributes of a loader for the block, which `DataLoader` itself does not allow."""
    originals = {name: vars(loader)[name] for name in attributes}
    vars(loader).update(attributes)
    try:
        yield
    finally:
        vars(loader).update(originals)


@functools.cache
def _tracked_class(original: Any) -> type:
    def iterate(loader: Any) -> Any:
        original_iter = functools.partial(original.__iter__, loader)
        tracker = vars(loader).get(_TRACKER)  # `type(loader)(...)` makes a loader without one
        return tracker.iterate(loader, original_iter) if tracker else original_iter()

    def reduce(loader: Any, protocol: int) -> Any:
        """Makes a copy or a pickle an ordinary loader."""
        plain = object.__new__(original)
        vars(plain).update(vars(loader))
        vars(plain).pop(_TRACKER, None)
        if torch_private.has_kept_iterator(plain):  # only a tracker can read its workers' batches
            torch_private.drop_kept_iterator(plain)
        return object.__new__, (original,), getattr(original, "__getstate__", vars)(plain)

    members = {
        "__iter__": iterate,
        "__reduce_ex__": reduce,
        "__module__": original.__module__,
        "_untracked_class": original,
    }
    tracked: type = type(original)(original.__name__, (original,), members)
    return tracked
