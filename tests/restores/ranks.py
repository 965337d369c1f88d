"""One rank of the property test: RANK FOLDER SEEDS.

The same processes form worlds of several sizes in turn, and write what they saw to JSON files.
Snapshots are files that stand for the agents' memory, on nodes of two ranks each.
"""

import contextlib
import json
import os
import sys
import warnings
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from elasticd.agent.runtime.ipc.snapshot_messages import WriteShard
from elasticd.agent.snapshots import checksums
from elasticd.trainer import CheckpointError
from elasticd.trainer.checkpoint.load import sources
from elasticd.trainer.checkpoint.load.planner import LoadPlanner
from elasticd.trainer.checkpoint.save.planner import SavePlanner
from elasticd.trainer.checkpoint.snapshot_format import MappedBuffer
from elasticd.trainer.checkpoint.stager import Stager
from elasticd.trainer.checkpoint.state.state_dict import StatefulObjects
from elasticd.trainer.checkpoint.storage import disk_format, paths, writer
from elasticd.trainer.collectives import Collectives
from elasticd.trainer.torch_private import reset_distributed_state
from tests.restores.states import KINDS, Job, Recipe, meshes

PROCESSES, NODE_SIZE = 4, 2
TIERS = ("memory", "peer", "disk")


def saved_size(seed):
    return (4, 2)[seed // len(KINDS) % 2]


def restored_sizes(seed):
    return saved_size(seed), [size for size in (1, 2, 3, 4) if size != saved_size(seed)][seed % 3]


def save(seed, directory, ranks):
    job = Job(seed, weights_seed=0)
    capturer = SavePlanner(StatefulObjects(job.state), ranks, ("run", 1), check_finite=True)
    for step in range(1, job.recipe.saved_step + 1):
        job.step(step)
        contents = capturer.build_payload(step)
    staging = directory / "staging"
    staging.mkdir(parents=True, exist_ok=True)
    with (directory / f"snapshot-{ranks.rank}").open("w+b") as file:
        file.truncate(contents.buffer_size)
        Stager([]).stage(contents, MappedBuffer(file.fileno()), on_done=lambda: None)
        assert checksums.append_checksums(
            file.fileno(), contents.size, contents.layout.float_ranges
        )
        written = writer.write_snapshot(
            file.fileno(), WriteShard(0, contents.size, str(staging / "save-1"), 1)
        )
    assert not written.error, written.error
    (directory / f"size-{ranks.rank}").write_text(str(contents.size))
    return job.observe()


@contextlib.contextmanager
def open_source(seed, directory, tier, rank):
    step, size = Recipe.draw(seed).saved_step, saved_size(seed)
    if tier == "disk":
        path = paths.step_dir(directory, step)
        disk_format.verify_files(path, seal := disk_format.read_manifest(path, step))
        yield sources.DiskSource(path, seal)
        return

    def fetch(order, into):
        fd = os.open(directory / f"snapshot-{order.rank}", os.O_RDWR)
        if into is None:
            return fd
        for start, length in order.ranges:
            os.pwrite(into, os.pread(fd, length, start), start)
        return os.close(fd)

    sizes = {}
    for saved in range(size):
        length = int((directory / f"size-{saved}").read_text())
        sizes.setdefault(f"node{saved // NODE_SIZE}", {})[saved] = length
    found = {"key": {"generation": 1, "step": step, "world_size": size}, "sizes": sizes}
    node = f"node{rank // NODE_SIZE}" if tier == "memory" else "a spare"
    with contextlib.closing(sources.SnapshotSource(found, node, fetch, print)) as source:
        yield source
        assert source.tier == "peer" or tier == "memory"


def restore(seed, directory, tier, ranks):
    job = Job(seed, weights_seed=1)
    with open_source(seed, directory, tier, ranks.rank) as source:
        reader = LoadPlanner(source, StatefulObjects(job.state), ranks.rank, ranks.world_size)
        try:
            ranks.run_on_all(lambda: reader.load(all_gather=ranks.all_gather))
        except CheckpointError as error:
            return str(error)
    return job.observe()


def main(rank, root, seeds):
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    os.environ["LOCAL_WORLD_SIZE"] = str(NODE_SIZE)
    results = {}
    # Each world ends with a barrier, and rank 0 is in all of them, so they do not overlap.
    for turn, (size, saves) in enumerate(
        [(2, True), (4, True), (3, False), (2, False), (1, False)]
    ):
        if rank >= size:
            continue
        store = f"file://{root}/store-{turn}"
        dist.init_process_group("gloo", store, timedelta(minutes=20), size, rank)
        ranks = Collectives([CheckpointError])
        for seed in seeds if saves else ():
            if saved_size(seed) == size:
                results[f"{seed} saved"] = save(seed, root / str(seed), ranks)
        dist.barrier()
        for seed in seeds if turn else ():
            for tier in TIERS if size in restored_sizes(seed) else ():
                results[f"{seed} {size} {tier}"] = restore(seed, root / str(seed), tier, ranks)
        dist.barrier()
        meshes.cache_clear()
        reset_distributed_state()
    (root / f"results-{rank}.json").write_text(json.dumps(results))


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]), json.loads(sys.argv[3]))
