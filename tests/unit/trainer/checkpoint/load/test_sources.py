"""Reading a snapshot's parts when a node does not answer, or has the wrong bytes."""

import contextlib
import errno
import os
from types import SimpleNamespace

import pytest
import torch

from elasticd.agent.snapshots import checksums
from elasticd.trainer import CheckpointError, PerRank, Replicated
from elasticd.trainer.checkpoint.errors import CorruptCheckpoint
from elasticd.trainer.checkpoint.load import sources
from elasticd.trainer.checkpoint.load.planner import LoadPlanner
from elasticd.trainer.checkpoint.save.planner import SavePlanner
from elasticd.trainer.checkpoint.snapshot_format import MappedBuffer
from elasticd.trainer.checkpoint.stager import Stager
from elasticd.trainer.checkpoint.state.state_dict import StatefulObjects
from elasticd.trainer.collectives import Collectives

SAVED = torch.arange(200_000)


def sealed(path, contents):
    with path.open("w+b") as file:
        file.truncate(contents.buffer_size)
        Stager([]).stage(contents, MappedBuffer(file.fileno()), on_done=lambda: None)
        checksums.append_checksums(file.fileno(), contents.size, [])
    return path


class Peers:
    """Nodes that hold a snapshot of step 5 of generation 2, and fail as they are told to."""

    def __init__(self, path):
        contents = SavePlanner(
            StatefulObjects({"data": SAVED}), Collectives(), ("run", 2), True
        ).build_payload(5)
        self.data, self.size = sealed(path, contents).read_bytes(), contents.size
        self.failures, self.corrupt, self.reported = {}, set(), []

    def restore(self, nodes, **key):
        key = {"generation": 2, "step": 5, "world_size": 1} | key
        found = {"key": key, "sizes": {node: {0: self.size} for node in nodes}}
        source = sources.SnapshotSource(
            found, "here", self._fetch, lambda s: self.reported.append(s.node)
        )
        with contextlib.closing(source):
            LoadPlanner(
                source, StatefulObjects({"data": (data := torch.zeros_like(SAVED))}), 0, 1
            ).load()
        return data

    def _fetch(self, order, into):
        if error := next(self.failures.get(order.node, iter(())), None):
            raise error
        data = self.data[::-1] if order.node in self.corrupt else self.data
        for start, length in order.ranges:
            os.pwrite(into, data[start : start + length], start)


@pytest.fixture
def peers(tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "_RETRY_DELAYS_S", (0, 0))
    return Peers(tmp_path / "snapshot")


@pytest.mark.parametrize("good_fetches", range(4))
def test_a_failed_fetch_is_tried_again(peers, good_fetches):
    errors = [TimeoutError(), OSError(errno.EMFILE, "Too many open files")]
    peers.failures["a"] = iter([None] * good_fetches + errors)
    assert peers.restore(["a"]).equal(SAVED)
    assert (list(peers.failures["a"]), peers.reported) == ([], [])


def test_a_node_that_does_not_answer_is_no_damage(peers):
    peers.failures["silent"] = iter(lambda: TimeoutError("timed out"), None)
    peers.corrupt.add("corrupt")
    assert peers.restore(["silent", "corrupt", "good"]).equal(SAVED)
    with pytest.raises(sources.ShardUnavailable, match="on silent, timed out"):
        peers.restore(["corrupt", "silent"])
    assert peers.reported == ["corrupt", "corrupt"]


@pytest.mark.parametrize("key", [{"step": 6}, {"generation": 3}])
def test_a_part_of_another_snapshot_is_not_restored(peers, key):
    with pytest.raises(CorruptCheckpoint, match="it holds step 5 of generation 2"):
        peers.restore(["a"], **key)
    assert peers.reported == ["a"]


def test_a_snapshot_of_replicas_that_have_come_to_differ_is_not_restored(tmp_path):
    sizes = {}
    for rank in (0, 1):
        model = torch.nn.LayerNorm(40)
        ranks = SimpleNamespace(
            rank=rank, world_size=2, is_connected=True, all_gather=lambda own: [own, own]
        )
        capturer = SavePlanner(
            StatefulObjects({"model": Replicated(model)}), ranks, ("run", 1), True
        )
        capturer.build_payload(1)
        model.bias.data += rank
        sealed(tmp_path / str(rank), contents := capturer.build_payload(2))
        sizes[rank] = contents.size

    def fetch(order, into):
        return os.open(tmp_path / str(order.rank), os.O_RDWR)

    found = {"key": {"generation": 1, "step": 2, "world_size": 2}, "sizes": {"here": sizes}}
    with contextlib.closing(sources.SnapshotSource(found, "here", fetch, print)) as source:
        with pytest.raises(CheckpointError, match=r"replicas of 'model' .*PerRank"):
            LoadPlanner(source, StatefulObjects({"model": Replicated(model)}), 0, 2).load()
        with pytest.raises(
            CorruptCheckpoint
        ):  # so that the corrected script goes on to an older step
            LoadPlanner(source, StatefulObjects({"model": PerRank(model)}), 0, 2)
