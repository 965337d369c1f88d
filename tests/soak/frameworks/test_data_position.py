"""The whole matrix of loaders, of which the unit tests run a sample, and jobs of two ranks."""

import functools
import sys

import pytest

from tests.harness import ROOT, free_port, run
from tests.unit.trainer.data_position import loaders
from tests.unit.trainer.data_position.loaders import Case, check_resumes, huggingface_stream

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

WITH_ACCELERATE = """
import itertools
from accelerate import Accelerator, DataLoaderConfiguration
from tests.unit.trainer.data_position.loaders import Case, check_resumes

accelerator = Accelerator(cpu=True)
assert accelerator.num_processes == 2
for order, options in itertools.product(
    ("random", "stream", "stream with state"),
    (
        {"dispatch_batches": False},
        {"dispatch_batches": True},
        {"dispatch_batches": True, "split_batches": True},
        {"dispatch_batches": False, "use_seedable_sampler": True, "data_seed": 1},
        {"dispatch_batches": False, "use_stateful_dataloader": True},
    ),
):
    print(order, options, flush=True)
    accelerator.dataloader_config = DataLoaderConfiguration(**options)
    case = Case(order, augments=True, batch_size=2)
    check_resumes(lambda: accelerator.prepare(case.make()))
"""


@pytest.mark.parametrize("loader_class", loaders.LOADER_CLASSES)
@pytest.mark.parametrize(("workers", "is_persistent"), [(0, False), (2, False), (2, True)])
@pytest.mark.parametrize("order", loaders.ORDERS)
def test_every_loader(order, workers, is_persistent, loader_class):
    for loop in loaders.LOOPS:
        case = Case(order, workers, is_persistent, True, 2 + (loop == "for"), loader_class, loop)
        if case.is_possible:
            case.check()


@pytest.mark.parametrize("is_shuffled", [False, True])
@pytest.mark.parametrize(("workers", "is_persistent"), [(0, False), (2, False), (2, True)])
def test_huggingface_streams(workers, is_persistent, is_shuffled):
    make = functools.partial(huggingface_stream, workers, is_shuffled, is_persistent)
    for sets_epoch in (False, True):
        check_resumes(make, lambda count: [3, count // 2, count - 2], sets_epoch=sets_epoch)


def test_workers_that_are_spawned():
    def make():
        loader = Case("random", workers=1, augments=True).make()
        loader.multiprocessing_context = "spawn"
        return loader

    whole = loaders.train(make, epochs=1)
    assert loaders.train(make, whole.snapshots[1], epochs=1).steps == whole.steps[2:]


def test_accelerate_on_two_ranks(tmp_path):
    (tmp_path / "job.py").write_text(WITH_ACCELERATE)
    torchrun = (sys.executable, "-m", "torch.distributed.run", "--master-port", free_port())
    done = run(*torchrun, "--nproc-per-node", 2, tmp_path / "job.py", env={"PYTHONPATH": str(ROOT)})
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("example", ["distributed_sampler.py", "stateful_dataloader.py"])
def test_an_example_continues_at_another_world_size(launcher, example):
    script = (ROOT / "examples" / example).read_text()
    report = "            checkpointer.step_done(step)\n"
    stopping = report + "            note(step=step)\n            if step == 14: sys.exit(0)\n"
    launcher.script(script.replace(report, stopping))
    launcher.start("job.py", "run", workers=2).wait()
    smaller = launcher.start("job.py", "run", workers=1).wait()
    assert "continues after batch 8 (saved: 4)" in smaller.stdout + smaller.stderr
    steps = [note["step"] for note in launcher.notes(rank=0)]
    assert steps == list(range(1, len(steps) + 1))
    assert len(steps) >= 40
