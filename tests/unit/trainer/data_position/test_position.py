"""What a restore does with a loader in the state, for the ways in which scripts use one."""

import copy
import gc
import itertools
import pickle
import random
import weakref

import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler
from torch.utils.data._utils.pin_memory import pin_memory
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

from elasticd.trainer import Checkpointer
from elasticd.trainer.checkpoint.state import tree
from elasticd.trainer.data_position import DataPosition, position, tracker, unsupported_reason
from elasticd.trainer.data_position.workers import WorkerBatch
from tests.unit.trainer.checkpoint.helpers import Box
from tests.unit.trainer.data_position.loaders import LOADER_CLASSES, Case, Samples, train

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def ids(batches):
    return [int(id_) for batch in batches for id_ in batch]


def shuffled(loader_class=DataLoader, **options):
    return loader_class(range(12), batch_size=2, shuffle=True, **options)


def state_after(loader, count):
    """Returns the position after so many batches, and the rest of that epoch."""
    recorded = DataPosition(loader)
    batches = iter(loader)
    list(itertools.islice(batches, count))
    return recorded.state_dict(), ids(batches)


def restored(loader, state):
    recorded = DataPosition(loader)
    recorded.load_state_dict(state)
    return recorded


@pytest.mark.parametrize("loader_class", LOADER_CLASSES)
class TestInACheckpointer:
    def run(self, directory, loader, until):
        """Trains with an iterator that was made before the restore."""
        seen = []
        with Checkpointer(directory, {"loader": loader}) as checkpointer:
            batches = iter(loader)
            for step in range(checkpointer.restore(), until):
                seen.append((next(batches).tolist(), torch.rand(()).item()))
                checkpointer.step_done(step + 1)
        return seen

    def test_the_loader_continues(self, tmp_path, loader_class):
        torch.manual_seed(0)
        whole = self.run(tmp_path / "whole", shuffled(loader_class), 6)
        torch.manual_seed(0)
        parts = [self.run(tmp_path / "parts", shuffled(loader_class), until) for until in (2, 6)]
        assert parts[0] + parts[1] == whole

    def test_a_restore_after_the_last_epoch_begins_the_next(self, tmp_path, loader_class):
        def run(directory, epochs):
            loader = shuffled(loader_class)
            with Checkpointer(directory, {"loader": loader}) as checkpointer:
                step = checkpointer.restore()
                for _ in range(step // 6, epochs):
                    order = ids(loader)
                    checkpointer.step_done(step := step + 6)
            return order

        torch.manual_seed(0)
        whole = run(tmp_path / "whole", 2)
        torch.manual_seed(0)
        assert run(tmp_path / "parts", 1) != run(tmp_path / "parts", 2) == whole


@pytest.fixture(params=["plain", "prepared"])
def make_loader(request):
    """Makes loaders of six batches, whose order depends on a generator of their own."""
    wrap = request.getfixturevalue("prepare") if request.param == "prepared" else lambda same: same
    return lambda: wrap(shuffled(generator=torch.Generator().manual_seed(1)))


class TestSavedAtTheLastBatchOfAnEpoch:
    def run(self, directory, loader, others, first_epoch, stop_at=None):
        seen = []
        with Checkpointer(directory, {"loader": loader} | others) as checkpointer:
            step = checkpointer.restore()
            for epoch in range(first_epoch(step), 2):
                for batch in loader:
                    seen.append((epoch, batch.tolist()))
                    step += 1
                    if "steps" in others:
                        others["steps"]["count"] = step
                    checkpointer.step_done(step)
                    if step == stop_at:
                        return seen
        return seen

    def check(self, tmp_path, make_loader, others, first_epoch):
        loader = make_loader()
        whole = [(epoch, batch.tolist()) for epoch in range(2) for batch in loader]
        parts = [self.run(tmp_path, make_loader(), others, first_epoch, at) for at in (6, None)]
        assert parts[0] + parts[1] == whole

    def test_a_loop_that_divides_the_step_loses_no_epoch(self, tmp_path, make_loader):
        others = {"steps": {"count": 0, "best_loss": 0.5}}
        self.check(tmp_path, make_loader, others, lambda step: step // 6)

    @pytest.mark.parametrize("name", ["epoch", "round"])
    def test_a_loop_that_keeps_its_epoch_repeats_none(self, tmp_path, make_loader, name):
        progress = {name: 0}
        self.check(tmp_path, make_loader, {"progress": progress}, lambda _: progress[name])

    @pytest.mark.parametrize(("scheduler_steps", "first_epoch"), [(0, 0), (6, 1)])
    def test_a_scheduler_counts_epochs_or_steps(self, tmp_path, scheduler_steps, first_epoch):
        model = torch.nn.Linear(1, 1)
        optimizer = torch.optim.SGD(model.parameters())
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
        scheduler.last_epoch = scheduler_steps
        others = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
        self.check(
            tmp_path, lambda: DataLoader(range(6)), others, lambda step: first_epoch if step else 0
        )


class TestAnotherIterator:
    @pytest.mark.parametrize("count", [1, None])
    def test_in_the_middle_of_an_epoch_leaves_the_position(self, make_loader, count):
        recorded = DataPosition(loader := make_loader())
        batches = iter(loader)
        list(itertools.islice(batches, 3))
        list(itertools.islice(loader, count))
        states = [recorded.state_dict()]
        rest = ids([next(batches)])
        states.append(recorded.state_dict())
        rest += ids(batches)
        for state, expected in zip(states, (rest, rest[2:]), strict=True):
            restored(other := make_loader(), state)
            assert ids(other) == expected

    def test_that_the_script_has_kept_does_not_get_the_position_back(self):
        recorded = DataPosition(loader := shuffled())
        kept = iter(loader)
        next(kept)
        list(loader)
        restored(other := shuffled(), recorded.state_dict())
        assert len(list(other)) == 6

    def test_does_not_use_up_a_reserved_position(self, make_loader):
        state, rest = state_after(make_loader(), 2)
        with restored(loader := make_loader(), state).reserved():
            assert len(list(loader)) == 6
        assert ids(loader) == rest


def test_the_state_that_an_earlier_release_saved_is_restored(tmp_path):
    class AsEarlier(Box):
        def state_dict(self):
            return self.value.state_dict()

    loader = shuffled(StatefulDataLoader)
    batches = iter(loader)
    with Checkpointer(tmp_path, {"loader": AsEarlier(loader)}) as checkpointer:
        next(batches)
        checkpointer.step_done(1)
    other = shuffled(StatefulDataLoader)
    with Checkpointer(tmp_path, {"loader": other}) as checkpointer:
        checkpointer.restore()
        assert ids(other) == ids(batches)


def test_a_subclass_with_its_own_state_skips_by_itself():
    class Resumable(DataLoader):
        def state_dict(self):
            return {"start": 4}

        def load_state_dict(self, state):
            del self.sampler[: state["start"]]

    state, rest = state_after(Resumable(range(8), 2, sampler=list(range(8))), 2)
    restored(loader := Resumable(range(8), 2, sampler=list(range(8))), state)
    assert ids(loader) == rest == [4, 5, 6, 7]


def test_skipped_batches_are_not_loaded():
    state, _ = state_after(DataLoader(Samples(), 2, True, collate_fn=lambda samples: [0]), 4)
    loader = DataLoader(Samples(), 2, True)
    assert restored(loader, state).batches_to_replay == 0
    assert len(list(loader)) == 1
    assert loader.dataset.loads == 2


def test_a_stream_is_read_again_inside_a_phase(monkeypatch):
    events = []

    class Logged(torch.utils.data.IterableDataset):
        def __iter__(self):
            return (events.append(index) or index for index in range(3))

    class Phase:
        def __init__(self, name, timeout_s):
            assert timeout_s > 1800

        def __enter__(self):
            events.append("begin")

        def __exit__(self, *_):
            events.append("end")

    state, _ = state_after(DataLoader(Logged()), 2)
    events.clear()
    monkeypatch.setattr(tracker, "phase", Phase)
    loader = DataLoader(Logged())
    assert restored(loader, state).batches_to_replay == 2
    assert ids(loader) == [2]
    assert events == ["begin", 0, 1, "end", 2]


def test_the_state_has_one_structure_and_a_bounded_size():
    samples = Samples(augments=True, size=60)
    whole = train(lambda: DataLoader(samples, collate_fn=torch.tensor), epochs=1)
    assert len(whole.snapshots[-1][1]["elasticd_position"]) < 200_000
    stream = train(Case("stream with state", loader_class=StatefulDataLoader).make)
    assert len({tuple(tree.flatten(state)) for _, state, _ in stream.snapshots}) == 1


def test_a_snapshot_before_the_first_batch_draws_no_random_number():
    recorded = DataPosition(shuffled(StatefulDataLoader))
    before = torch.get_rng_state()
    recorded.state_dict()
    assert torch.equal(torch.get_rng_state(), before)


def test_a_snapshot_between_the_restore_and_the_first_batch_keeps_the_position():
    state, rest = state_after(shuffled(), 2)
    loader = shuffled()
    restored(loader, restored(shuffled(), state).state_dict())
    assert ids(loader) == rest


class TestEpochs:
    def loader(self, epoch=0, rank=0, world_size=1, loader_class=DataLoader):
        sampler = DistributedSampler(range(24), world_size, rank)
        sampler.set_epoch(epoch)
        return loader_class(range(24), batch_size=2, sampler=sampler)

    def test_a_later_epoch_begins_at_once(self):
        state, _ = state_after(self.loader(epoch=1), 12)
        restored(loader := self.loader(), state)
        loader.sampler.set_epoch(2)
        assert ids(loader) == ids(self.loader(epoch=2))

    def test_a_script_that_forgets_its_epoch_is_told(self, caplog):
        state, rest = state_after(self.loader(epoch=1), 3)
        restored(loader := self.loader(), state)
        loader.sampler.set_epoch(0)
        assert ids(loader) == rest
        assert "continues in epoch 1, but the script has called set_epoch(0)" in caplog.text

    def test_the_rest_can_be_dropped(self):
        state, _ = state_after(self.loader(epoch=1), 3)
        restored(loader := self.loader(), state).start_new_epoch()
        assert ids(loader) == ids(self.loader(epoch=1))

    def test_an_epoch_that_began_with_a_skip_is_resumed(self):
        torch.manual_seed(0)
        order = ids(shuffled())
        torch.manual_seed(0)
        DataPosition(loader := shuffled()).skip(2)
        state, rest = state_after(loader, 1)
        restored(other := shuffled(), state)
        assert ids(other) == rest == order[6:]

    @pytest.mark.parametrize("loader_class", LOADER_CLASSES)
    @pytest.mark.parametrize("new_size", [1, 3])
    def test_at_another_world_size_each_sample_is_seen_once(
        self, monkeypatch, new_size, loader_class
    ):
        monkeypatch.setattr(position, "_world_size", lambda: 2)
        saved = [state_after(self.loader(1, rank, 2, loader_class), 3) for rank in range(2)]
        monkeypatch.setattr(position, "_world_size", lambda: new_size)
        rest = []
        for rank in range(new_size):
            loader, other = (self.loader(0, rank, new_size, loader_class) for _ in range(2))
            resized = restored(loader, saved[rank % 2][0])
            assert (resized.is_resized, resized.batches_to_replay) == (True, 0)
            rest += ids([next(iter(loader))])
            restored(other, resized.state_dict())
            rest += ids(other)
        assert sorted(rest) == sorted(saved[0][1] + saved[1][1])


@pytest.mark.parametrize("loader_class", LOADER_CLASSES)
def test_another_number_of_workers_continues_in_the_same_order(loader_class):
    state, rest = state_after(shuffled(loader_class, num_workers=1), 3)
    restored(loader := shuffled(loader_class, num_workers=2), state)
    assert ids(loader) == rest


@pytest.mark.parametrize(("is_interchangeable", "first_id"), [(False, 2), (True, 4)])
def test_a_stream_at_twice_the_world_size(monkeypatch, is_interchangeable, first_id):
    make = Case("stream with state", batch_size=1, loader_class=StatefulDataLoader).make
    recorded = DataPosition(loader := make())
    list(itertools.islice(loader, 4))
    state = recorded.state_dict()
    monkeypatch.setattr(position, "_world_size", lambda: 2)
    loader = make()
    DataPosition(loader, is_state_interchangeable=is_interchangeable).load_state_dict(state)
    assert [batch[0, 0] for batch in loader] == list(range(first_id, 10))


def test_a_sampler_that_cannot_repeat_its_order_is_reported(caplog):
    class ShufflesInPlace(list):
        def __iter__(self):
            random.shuffle(self)
            return super().__iter__()

    random.seed(0)
    DataPosition(loader := DataLoader(range(12), 4, sampler=ShufflesInPlace(range(12))))
    list(loader)
    state, _ = state_after(loader, 1)
    restored(other := DataLoader(range(12), 4, sampler=ShufflesInPlace(range(12))), state)
    assert len(list(other)) == 2
    assert "the sampler did not repeat its order" in caplog.text


def test_an_iterator_from_before_the_checkpointer_is_reported(caplog):
    state, _ = state_after(shuffled(StatefulDataLoader), 1)
    iter(loader := shuffled(StatefulDataLoader))
    restored(loader, state)
    assert "call iter(loader) after restore()" in caplog.text


def test_the_loader_still_looks_copies_and_is_freed_like_any_other():
    loader = DataLoader(range(4), batch_size=2)
    sampler = loader.batch_sampler
    DataPosition(loader)
    assert len(iter(loader)) == 2
    assert (type(loader).__name__, loader.batch_sampler) == ("DataLoader", sampler)
    for duplicate in (copy.deepcopy(loader), pickle.loads(pickle.dumps(loader))):
        assert type(duplicate) is DataLoader
        assert ids(duplicate) == [0, 1, 2, 3]
    assert ids(type(loader)(range(2))) == [0, 1]
    reference = weakref.ref(loader)
    gc.disable()
    try:
        del loader
        assert reference() is None
    finally:
        gc.enable()


def test_a_copy_uses_the_getstate_of_a_subclass():
    class WithFile(DataLoader):
        def __getstate__(self):
            return vars(self) | {"file": None}

    DataPosition(loader := WithFile(range(2)))
    loader.file = (line for line in "a generator cannot be copied")
    assert ids(copy.deepcopy(loader)) == [0, 1]


def test_a_copy_does_not_share_the_recorded_workers():
    DataPosition(loader := DataLoader(range(2), num_workers=1, persistent_workers=True))
    assert ids(loader) == ids(copy.copy(loader)) == [0, 1]


def test_torch_pins_a_batch_of_any_type_on_its_way_from_a_worker(monkeypatch):
    class Custom:
        def pin_memory(self):
            return "pinned batch"

    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda *_: "pinned tensor")
    states = {"torch ": b"state"}
    pinned = pin_memory(WorkerBatch([Custom(), {"x": torch.ones(1)}], 1, states))
    assert type(pinned) is WorkerBatch
    assert pinned == (["pinned batch", {"x": "pinned tensor"}], 1, states)


def test_a_dataset_may_be_given_a_fraction_of_an_epoch():
    def make():
        samples = Samples()
        samples.epoch = 0
        return DataLoader(samples, 2)

    recorded = DataPosition(loader := make())
    batches = iter(loader)
    next(batches)
    loader.dataset.epoch = 0.2
    next(batches)
    restored(other := make(), recorded.state_dict())
    assert len(list(other)) == 3


def test_loaders_that_cannot_be_resumed_exactly_have_a_reason():
    sampler = StatefulDistributedSampler(range(4), 1, 0)
    assert "not an ordinary" in unsupported_reason(object.__new__(DataLoader))
    assert "list" in unsupported_reason([1, 2])
    assert "in_order" in unsupported_reason(shuffled(num_workers=2, in_order=False))
    assert "sampler" in unsupported_reason(DataLoader(range(4), sampler=sampler))
    assert unsupported_reason(StatefulDataLoader(range(4), sampler=sampler)) is None
