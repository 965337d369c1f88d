"""What differs for loaders and streams that have their own `state_dict`.

Neither torchdata nor Hugging Face's `datasets` is imported, because both are optional.
"""

import inspect
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

from torch.utils.data import IterableDataset

from elasticd.trainer.data_position.generators import find_objects
from elasticd.trainer.data_position.hooks import original_class

# The keys under which torchdata's state holds that of a dataset and of the dataset's iterator.
_DATASET_KEYS = ("dataset_state", "dataset_iter_state")


def has_state(value: Any) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def is_torchdata_loader(loader: Any) -> bool:
    return any(cls.__module__.startswith("torchdata.") for cls in type(loader).__mro__)


def has_torchdata_state(loader: Any) -> bool:
    """Returns whether the loader's `state_dict` is that of `StatefulDataLoader`, unchanged."""
    method = getattr(original_class(loader), "state_dict", None)
    return getattr(method, "__module__", "").startswith("torchdata.")


def includes_dataset(loader_state: Any) -> bool:
    """Returns whether the state of a `StatefulDataLoader` has a position in its stream.

    If it has none, torchdata reads the stream again and counts those batches twice, so that its
    next restore skips too many.
    """
    return isinstance(loader_state, Mapping) and any(
        value is not None if key in _DATASET_KEYS else includes_dataset(value)
        for key, value in loader_state.items()
    )


def is_lazy_and_stateless(sampler: Any) -> bool:
    """Returns whether torchdata would skip this sampler's batches only at the next fetch."""
    return inspect.isgeneratorfunction(type(sampler).__iter__) and not has_state(sampler)


def is_huggingface_stream(dataset: Any) -> bool:
    return type(dataset).__module__ == "datasets.iterable_dataset"


def has_shuffle_buffer(dataset: Any) -> bool:
    """Returns whether a Hugging Face stream holds samples that its state leaves out."""
    parts = find_objects({"dataset": dataset}).values()
    return any(type(part).__name__ == "BufferShuffledExamplesIterable" for part in parts)


class HuggingFaceStream(IterableDataset[Any]):
    """Stands in for a Hugging Face streaming dataset, to correct two faults in its state.

    The dataset starts every later epoch at a loaded state too, unless `set_epoch` is called. And
    until it has yielded a sample, it reports an earlier state, and not the one that was loaded.
    """

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset
        self._loaded: dict[str, Any] = {}  # for the next iteration
        self._start: dict[str, Any] | None = {}  # of this iteration, until it has begun

    def __getattr__(self, name: str) -> Any:
        if "dataset" not in vars(self):  # this object is being unpickled
            raise AttributeError(name)
        return getattr(self.dataset, name)

    def __iter__(self) -> Iterator[Any]:
        self._start, self._loaded = self._loaded, {}
        return self._samples(self._start)

    def state_dict(self) -> Any:
        return self.dataset.state_dict() if self._start is None else self._start

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._loaded = state

    def _samples(self, start: dict[str, Any]) -> Iterator[Any]:
        self._start = None
        samples = iter(self.dataset)
        if start:
            self.dataset.load_state_dict(start)
            first = list(itertools.islice(samples, 1))  # the dataset applies the state now
            self.dataset.load_state_dict({})
            yield from first
        yield from samples
