"""Loaders of many kinds, and a training loop that can be resumed from any of its steps."""

import itertools
import logging
import random
from dataclasses import dataclass
from unittest import mock

import numpy as np
import torch
from torch.utils import data
from torchdata.stateful_dataloader import StatefulDataLoader

from elasticd.trainer.checkpoint.state import leaf_codec, tree
from elasticd.trainer.checkpoint.state.state_dict import get_rng_states, set_rng_states
from elasticd.trainer.data_position import DataPosition

SIZE = 10
MAP_ORDERS = (
    "sequential",
    "random",
    "own generator",
    "replacement",
    "weighted",
    "distributed",
    "counting batches",
    "drawing batches",
    "unbatched",
)
ORDERS = (*MAP_ORDERS, "stream", "stream with state")
LOOPS = ("for", "ahead", "count")
LOADER_CLASSES = (data.DataLoader, StatefulDataLoader)


def noise():
    return torch.rand((), device="cpu").item() + random.random() + np.random.rand()


class Samples(data.Dataset):
    def __init__(self, augments=False, size=SIZE):
        self.augments = augments
        self.size = size
        self.generator = np.random.default_rng(1)
        self.loads = 0

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        self.loads += 1
        return index, noise() + self.generator.random() if self.augments else 0


class Stream(data.IterableDataset):
    def __init__(self, augments=False):
        self.augments = augments

    def samples(self):
        worker = data.get_worker_info()
        ids = list(range(SIZE))
        if worker:
            ids = ids[worker.id :: worker.num_workers]
            random.Random(worker.seed).shuffle(ids)
        return ids

    def __iter__(self):
        for index in self.samples():
            yield index, noise() if self.augments else 0


class StreamWithState(Stream):
    def __init__(self, augments=False):
        super().__init__(augments)
        self.start = self.offset = 0

    def __iter__(self):
        self.offset, self.start = self.start, 0
        return self.read()

    def read(self):
        for index in self.samples()[self.offset :]:
            self.offset += 1
            yield index, noise() if self.augments else 0

    def state_dict(self):
        return {"offset": np.int64(self.offset), "seen": torch.zeros(self.offset)}

    def load_state_dict(self, state):
        self.start = int(state["offset"])


class CountingBatches:
    """Counts its own epochs, and has batches of several sizes."""

    def __init__(self):
        self.epoch = 0

    def __iter__(self):
        self.epoch += 1
        ids = random.Random(self.epoch).sample(range(SIZE), SIZE)
        yield from (ids[:1], ids[1:4], ids[4:6], ids[6:])


class DrawingBatches:
    """Draws each batch from the global generator when it is asked for."""

    def __len__(self):
        return 7

    def __iter__(self):
        for _ in range(7):
            yield torch.randint(SIZE, [2]).tolist()


class Collator:
    """Creates its generator at the first batch, as Hugging Face's masking collator does."""

    def __init__(self, augments=False):
        self.augments = augments
        self.generator = None

    def __call__(self, samples):
        if self.augments and self.generator is None:
            self.generator = torch.Generator().manual_seed(2)
        extra = torch.rand((), generator=self.generator).item() if self.augments else 0
        return torch.from_numpy(np.array(samples, np.float64).reshape(-1, 2) + np.array([0, extra]))


@dataclass(frozen=True)
class Case:
    order: str = "random"
    workers: int = 0
    is_persistent: bool = False
    augments: bool = False
    batch_size: int = 3
    loader_class: type = data.DataLoader
    # "for" runs into StopIteration. "ahead" holds a batch, and "count" stops by the length, as
    # Lightning does for loaders without and with a length.
    loop: str = "for"

    @property
    def is_possible(self):
        has_length = self.order in MAP_ORDERS and self.order != "counting batches"
        return (has_length or self.loop != "count") and (self.workers or not self.is_persistent)

    def check(self, steps=None, epochs=2):
        check_resumes(self.make, steps or seeded_steps(self), loop=self.loop, epochs=epochs)

    def make(self):
        samples = Samples(self.augments)
        generator = torch.Generator().manual_seed(3)
        options = {
            "sequential": {},
            "random": {"shuffle": True},
            "own generator": {"shuffle": True, "generator": generator},
            "replacement": {"sampler": data.RandomSampler(samples, True, generator=generator)},
            "weighted": {"sampler": data.WeightedRandomSampler(range(1, SIZE + 1), SIZE)},
            "distributed": {"sampler": data.DistributedSampler(samples, 1, 0)},
            "counting batches": {"batch_sampler": CountingBatches(), "batch_size": 1},
            "drawing batches": {"batch_sampler": DrawingBatches(), "batch_size": 1},
            "unbatched": {"sampler": data.SubsetRandomSampler(range(5)), "batch_size": None},
            "stream": {"dataset": Stream(self.augments)},
            "stream with state": {"dataset": StreamWithState(self.augments)},
        }[self.order]
        return self.loader_class(
            **{"dataset": samples, "batch_size": self.batch_size} | options,
            collate_fn=Collator(self.augments),
            num_workers=self.workers,
            persistent_workers=self.is_persistent,
        )


def huggingface_stream(workers=0, is_shuffled=False, is_persistent=False):
    import datasets

    rows = datasets.Dataset.from_dict({"id": range(2 * SIZE)}).to_iterable_dataset(num_shards=2)
    return StatefulDataLoader(
        rows.shuffle(seed=0, buffer_size=6) if is_shuffled else rows,
        batch_size=3,
        num_workers=workers,
        persistent_workers=is_persistent,
        collate_fn=lambda samples: torch.tensor([sample["id"] for sample in samples]),
    )


def stored(state):
    """Returns a state as a Checkpointer would restore it."""
    packed = leaf_codec.torch_dumps(tree.map_leaves(state, leaf_codec.pack))
    return tree.map_leaves(leaf_codec.torch_loads(packed), leaf_codec.unpack)


@dataclass
class Run:
    steps: list  # each step's batch, and the random numbers that the model drew
    snapshots: list  # after each step


def train(make_loader, snapshot=None, *, loop="for", epochs=2, is_tracked=True, sets_epoch=True):
    seed = 0 if snapshot is None else 99  # a restore must not rely on the script's seeds
    torch.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)
    loader = make_loader()
    held = []
    prefetched = (lambda: len(held)) if loop == "ahead" else None
    position = DataPosition(loader, prefetched) if is_tracked else None
    first_epoch = 0
    if snapshot:
        first_epoch, state, generators = snapshot
        position.load_state_dict(stored(state))
        set_rng_states(generators)
        if loop == "ahead" and state["is_last"]:
            first_epoch += 1
    run = Run([], [])
    for epoch in range(first_epoch, epochs):
        for part in (loader, loader.sampler, loader.dataset):
            if sets_epoch and hasattr(part, "set_epoch"):
                part.set_epoch(epoch)
        batches = iter(loader)
        if loop == "count":
            done = position.batches_done if position else 0
            batches = itertools.islice(batches, len(loader) - done)
        for batch in _one_ahead(batches, held) if loop == "ahead" else batches:
            run.steps.append((batch.tolist(), noise()))
            if position:
                state = position.state_dict() | {"is_last": not held}
                run.snapshots.append((epoch, stored(state), get_rng_states()))
    return run


def _one_ahead(batches, held):
    held.extend(itertools.islice(batches, 1))
    while held:
        batch = held.pop()
        held.extend(itertools.islice(batches, 1))
        yield batch


def check_resumes(make_loader, steps=None, **options):
    """Resumes after `steps`, by default after each, and then once more a step later."""
    whole = train(make_loader, **options)
    assert whole.steps == train(make_loader, is_tracked=False, **options).steps
    with mock.patch.object(logging.getLogger("elasticd"), "warning") as warning:
        for step in steps(len(whole.steps)) if steps else range(1, len(whole.steps) + 1):
            resumed = train(make_loader, whole.snapshots[step - 1], **options)
            assert resumed.steps == whole.steps[step:], f"resumed after step {step}"
            if resumed.steps:
                again = train(make_loader, resumed.snapshots[0], **options)
                assert again.steps == whole.steps[step + 1 :], f"after {step} and {step + 1}"
    warning.assert_not_called()


def seeded_steps(seed):
    """Chooses the last step of the first epoch of two, and any other step."""
    return lambda count: [count // 2, random.Random(str(seed)).randrange(1, count)]
