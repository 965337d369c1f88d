"""Snapshots of real DTensors. The ranks take turns in this process, in a fake group."""

import asyncio
import contextlib
import os
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import _clear_sharding_prop_cache
from torch.testing._internal.distributed.fake_pg import FakeStore

from elasticd.agent.core.model.snapshots import SnapshotKey
from elasticd.agent.snapshots import checksums, memory_budget
from elasticd.agent.snapshots.buffer_pool import Buffer as VaultSlot
from elasticd.agent.snapshots.buffer_pool import BufferPool, SnapshotShard
from elasticd.trainer import Replicated
from elasticd.trainer.checkpoint.errors import CorruptCheckpoint
from elasticd.trainer.checkpoint.load import sources
from elasticd.trainer.checkpoint.load.planner import LoadPlanner
from elasticd.trainer.checkpoint.save import intervals
from elasticd.trainer.checkpoint.save.planner import SavePlanner
from elasticd.trainer.checkpoint.snapshot_format import MappedBuffer
from elasticd.trainer.checkpoint.stager import Stager
from elasticd.trainer.checkpoint.state.state_dict import StatefulObjects

NODE_SIZE = 2
GIB = 1 << 30


@contextlib.contextmanager
def as_rank(rank, shape, whole, dim):
    """Yields its share of a tensor, on a mesh of replicas and shards."""
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=shape[0] * shape[1])
    try:
        mesh = init_device_mesh("cpu", shape)
        yield distribute_tensor(whole.clone(), mesh, [Replicate(), Shard(dim)], src_data_rank=None)
    finally:
        dist.destroy_process_group()
        _clear_sharding_prop_cache()  # it holds this rank's mesh


def state_of(**tensors):
    weights = {name: nn.Parameter(t, requires_grad=False) for name, t in tensors.items()}
    return StatefulObjects({"model": Replicated(nn.ParameterDict(weights))})


def capture(state, rank=0, size=1):
    ranks = SimpleNamespace(
        rank=rank, world_size=size, is_connected=True, all_gather=lambda value: [value]
    )
    with mock.patch.dict(os.environ, LOCAL_WORLD_SIZE=str(NODE_SIZE)):
        return SavePlanner(state, ranks, ("run", 1), check_finite=True).build_payload(5)


class Nodes(contextlib.ExitStack):
    """Their memory, with a snapshot of `whole` and of a weight that all ranks have."""

    def __init__(self, shape, whole, dim):
        super().__init__()
        self.size, self.parts, self.fetched = shape[0] * shape[1], [], 0
        for rank in range(self.size):
            with as_rank(rank, shape, whole, dim) as sharded:
                contents = capture(state_of(sharded=sharded, shared=whole[:1]), rank, self.size)
            self.parts.append((self.enter_context(filled(contents)), contents))

    def restore(self, rank, shape, whole, dim):
        sizes = {}
        for saved, (_, contents) in enumerate(self.parts):
            sizes.setdefault(str(saved // NODE_SIZE), {})[saved] = contents.size
        found = {"key": {"generation": 1, "step": 5, "world_size": self.size}, "sizes": sizes}
        source = sources.SnapshotSource(
            found, str(rank // NODE_SIZE), self._fetch, lambda spoilt: None
        )
        with as_rank(rank, shape, whole, dim) as expected, contextlib.closing(source):
            sharded, shared = torch.zeros_like(expected), torch.zeros_like(whole[:1])
            LoadPlanner(
                source, state_of(sharded=sharded, shared=shared), rank, shape[0] * shape[1]
            ).load()
            assert sharded.to_local().equal(expected.to_local()) and shared.equal(whole[:1])

    def _fetch(self, order, into):
        fd = self.parts[order.rank][0]
        for start, length in order.ranges:
            self.fetched += os.pwrite(into, os.pread(fd, length, start), start)
        return os.dup(fd) if into is None else None


@contextlib.contextmanager
def filled(contents, is_finite=True):
    with open(os.memfd_create("test"), "wb") as file:
        file.truncate(contents.buffer_size)
        Stager([]).stage(contents, MappedBuffer(file.fileno()), on_done=lambda: None)
        assert (
            checksums.append_checksums(file.fileno(), contents.size, contents.layout.float_ranges)
            == is_finite
        )
        yield file.fileno()


MESHES = st.tuples(st.integers(1, 2), st.integers(1, 5))
DTYPES = [torch.float32, torch.bfloat16, torch.float64, torch.int8, torch.bool, torch.complex64]


@settings(max_examples=40)
@given(MESHES, MESHES, st.integers(1, 11), st.sampled_from(DTYPES), *[st.integers(0, 1)] * 2)
def test_any_world_size_restores_any_other(old, new, rows, dtype, old_dim, new_dim):
    whole = torch.arange(1, rows * 3 + 1).view(rows, 3).to(dtype)
    with Nodes(old, whole, old_dim) as nodes:
        for rank in range(new[0] * new[1]):
            nodes.restore(rank, new, whole, new_dim)


def test_what_ranks_share_is_kept_once_a_node_and_written_once():
    whole = torch.ones(4, 8)
    with Nodes((4, 1), whole, 0) as nodes:
        layouts = [contents.layout for _, contents in nodes.parts]
    pieces = [[piece for piece in layout.items if piece.is_weight] for layout in layouts]
    for node in (pieces[0] + pieces[1], pieces[2] + pieces[3]):
        assert sorted(piece.chunk.path[1] for piece in node) == ["sharded", "shared"]
    assert [[piece.is_redundant for piece in own] for own in pieces] == [[False]] * 2 + [[True]] * 2


def test_a_rank_fetches_little_more_than_its_own_range():
    whole = torch.rand(64, 1 << 16)
    with Nodes((1, 1), whole, 0) as nodes:
        nodes.restore(5, (1, 8), whole, 0)
    assert whole.nbytes / 8 <= nodes.fetched <= whole.nbytes / 8 + 6 * checksums.BLOCK_BYTES


def test_no_flipped_byte_goes_unnoticed():
    whole = torch.rand(2, 2)
    with Nodes((1, 1), whole, 0) as nodes:
        fd, contents = nodes.parts[0]
        for at in (*range(0, contents.size, 499), contents.size - 1, contents.size + 7):
            good = os.pread(fd, 1, at)
            os.pwrite(fd, bytes([good[0] ^ 4]), at)
            assert not checksums.is_intact(fd, contents.size)
            with pytest.raises(CorruptCheckpoint):
                nodes.restore(0, (1, 1), whole, 0)
            os.pwrite(fd, good, at)


@pytest.mark.parametrize(
    "dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.float8_e5m2]
)
def test_a_weight_must_be_finite_and_a_buffer_need_not(dtype):
    for value in (torch.finfo(dtype).max, -torch.inf, torch.nan):
        weight = torch.zeros(300_001, dtype=torch.float64).index_fill(
            0, torch.tensor(300_000), value
        )
        state = state_of(odd=torch.ones(3, dtype=torch.int8), weight=weight.to(dtype))
        state.objects["model"]["weight"].requires_grad_()
        state.objects["model"].register_buffer("mask", torch.full([3], -torch.inf).to(dtype))
        with filled(capture(state), is_finite=value > 0):
            pass


@pytest.mark.parametrize("overlap", [False, True])
def test_a_gpu_waits_for_the_whole_copy_unless_the_weights_may_overlap(overlap):
    """Against a stand-in for CUDA's streams, which shows the order of calls and no more."""
    model = nn.BatchNorm1d(2)
    optimizer, calls = torch.optim.SGD(model.parameters()), mock.MagicMock()
    contents, copier = capture(StatefulObjects({"model": model})), Stager([optimizer], overlap)
    contents.tensors[:] = [mock.Mock(device="gpu", is_cuda=True) for _ in contents.tensors]
    kinds = [calls.weight if p.is_weight else calls.buffer for p in contents.layout.items]
    calls.cuda.Stream().record_event.side_effect = [calls.buffers_copied, calls.weights_copied]
    with mock.patch("elasticd.trainer.checkpoint.stager.torch.cuda", calls.cuda):
        copier.detect_device(contents)
        copier.stage(contents, SimpleNamespace(prepare=lambda _: kinds), calls.publish)
        copier.wait()
        training = calls.cuda.current_stream.return_value
        if overlap:
            training.wait_event.assert_called_once_with(calls.buffers_copied)
            optimizer._optimizer_step_pre_hooks.popitem()[1](optimizer, (), {})
        training.wait_event.assert_called_with(calls.weights_copied)
    order = [name.rpartition(").")[2] for name, _, _ in calls.mock_calls]
    assert [n for n in order if n.endswith(("copy_", "event"))] == [
        *["buffer.copy_"] * 3,
        *["record_event", "wait_event"],
        *["weight.copy_"] * 2,
        *["record_event", "wait_event"],
    ]
    assert order.index("weights_copied.synchronize") < order.index("publish")


@pytest.mark.parametrize(
    ("usable_gib", "slots", "replicates"),
    [
        (1000, 4, True),
        (350, 3, True),
        (349, 3, False),
        (140, 2, False),
        (70, 1, False),
        (9, 0, False),
    ],
)
def test_70_gib_of_state_get_the_tiers_that_fit(usable_gib, slots, replicates):
    share = memory_budget.compute_budget(usable_gib * GIB, 70 * GIB // 8, 8, has_peers=True, keep=3)
    assert (share.buffers_per_rank, share.can_replicate) == (slots, replicates)


@pytest.mark.parametrize(
    ("line", "folder", "files", "cache"),
    [
        ("0::/job/step", "job", ("memory.max", "memory.current"), "inactive_file"),
        (
            "4:memory:/job/step",
            "memory/job",
            ("memory.limit_in_bytes", "memory.usage_in_bytes"),
            "total_inactive_file",
        ),
    ],
)
def test_a_cgroup_further_up_limits_the_budget(tmp_path, line, folder, files, cache):
    group = tmp_path / "fs" / "cgroup" / folder
    (group / "step").mkdir(parents=True)
    (group / "step" / files[0]).write_text("max\n")
    for name, text in zip((*files, "memory.stat"), ("1000", "700", f"{cache} 300"), strict=True):
        (group / name).write_text(f"{text}\n")
    (tmp_path / "cgroup").write_text(f"{line}\n")
    assert memory_budget.free_bytes(tmp_path, tmp_path / "cgroup") == 500


@given(st.floats(1e-3, 10), st.floats(0.1, 100))
def test_the_cadence_keeps_the_budget_and_wastes_little_of_it(cost_s, step_s):
    every = intervals.snapshot_interval([100, cost_s, cost_s], step_s)
    assert cost_s / (every * step_s) <= 0.02 + 1e-9
    assert every <= 1.2 * cost_s / (0.02 * step_s) + 1


@pytest.mark.parametrize("is_readable", [True, False])
def test_a_check_speaks_of_the_part_that_it_has_read(tmp_path, is_readable):
    async def check():
        vault = BufferPool(None, tmp_path, lambda: None)
        await vault.allocate(slot := VaultSlot(None, 4096))
        checksums.append_checksums(slot.fd, 100, [])
        slot.set_shard(SnapshotShard(SnapshotKey(1, 1, 1, False, "run", 1), 0, 100, False))
        if is_readable:  # and no longer wanted meanwhile
            asyncio.get_running_loop().call_soon(slot.set_shard, None)
        else:
            os.close(slot.fd)
            slot.fd = -1
        return await vault.verify(slot)

    assert asyncio.run(check()) == is_readable
