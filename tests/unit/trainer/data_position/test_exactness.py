"""A resumed loop gets the batches and random numbers of a loop that never recorded its position.

tests/soak/frameworks/test_data_position.py runs the whole matrix.
"""

import functools
import random

import pytest
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from elasticd.trainer.data_position import tracker
from tests.unit.trainer.data_position import loaders
from tests.unit.trainer.data_position.loaders import Case, check_resumes, huggingface_stream, train

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.mark.parametrize("loader_class", loaders.LOADER_CLASSES)
@pytest.mark.parametrize("order", loaders.ORDERS)
def test_each_order_with_augmentation_in_the_main_process(order, loader_class):
    cases = [
        Case(order, augments=True, batch_size=size, loader_class=loader_class, loop=loop)
        for loop in loaders.LOOPS
        for size in (2, 3)
    ]
    possible = [case for case in cases if case.is_possible]
    random.Random(f"{order} {loader_class.__name__}").choice(possible).check()


@pytest.mark.parametrize(
    ("order", "is_persistent", "loader_class", "loop"),
    [
        ("drawing batches", False, DataLoader, "ahead"),
        ("random", True, DataLoader, "count"),
        ("stream", True, DataLoader, "ahead"),
        ("stream with state", True, StatefulDataLoader, "for"),
    ],
)
def test_augmentation_in_workers(order, is_persistent, loader_class, loop):
    case = Case(order, 2, is_persistent, True, 2, loader_class, loop)
    case.check(lambda count: [count // 2, count - 2])


def test_persistent_workers_that_were_started_before_the_recording():
    def make():
        loader = Case("random", workers=1, is_persistent=True, augments=True).make()
        next(iter(loader))
        return loader

    whole = train(make)
    assert train(make, whole.snapshots[1]).steps == whole.steps[2:]
    plain = train(make, is_tracked=False).steps
    # The workers are new, but the order and the model's random numbers are as without a record.
    assert [(batch[0][0], drawn) for batch, drawn in whole.steps] == [
        (batch[0][0], drawn) for batch, drawn in plain
    ]


def test_a_subclass_with_its_own_iteration_sees_ordinary_batches():
    class Doubling(DataLoader):
        def __iter__(self):
            return (2 * batch for batch in super().__iter__())

    Case("random", workers=1, augments=True, loader_class=Doubling).check(lambda count: [2])


@pytest.mark.parametrize(
    ("order", "loop", "options"),
    [
        ("random", "for", {}),
        ("random", "count", {"num_processes": 2, "process_index": 1}),
        ("random", "count", {"use_seedable_sampler": True, "data_seed": 1}),
        ("random", "count", {"use_stateful_dataloader": True}),
        ("stream", "for", {"put_on_device": True}),  # a dispatcher
    ],
)
def test_a_loader_that_accelerate_has_prepared(prepare, order, loop, options):
    case = Case(order, augments=True, batch_size=2)
    check_resumes(lambda: prepare(case.make(), **options), lambda n: [1, n // 2], loop=loop)


class TestHuggingFaceStream:
    def test_later_epochs_are_whole_without_set_epoch(self):
        check_resumes(huggingface_stream, lambda count: [3], sets_epoch=False)

    def test_a_worker_keeps_its_position_through_two_restarts_in_a_row(self):
        check_resumes(functools.partial(huggingface_stream, workers=2), lambda count: [3], epochs=1)

    def test_the_shuffle_buffer_is_not_lost(self):
        check_resumes(functools.partial(huggingface_stream, is_shuffled=True), lambda count: [9])

    def test_a_long_way_into_a_shuffled_stream_its_state_is_used(self, monkeypatch, caplog):
        monkeypatch.setattr(tracker, "MAX_SHUFFLED_REPLAY", 1)
        make = functools.partial(huggingface_stream, is_shuffled=True)
        whole = train(make, epochs=1)
        resumed = train(make, whole.snapshots[1], epochs=1)
        assert 0 < len(resumed.steps) < len(whole.steps) - 2
        assert "continues without its shuffle buffer" in caplog.text
