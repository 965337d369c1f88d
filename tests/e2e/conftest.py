import pytest

from tests import dpo_runs
from tests.harness import BIN, run


@pytest.fixture(scope="session")
def undisturbed(tmp_path_factory):
    """The folder of a DPO run on 2 ranks, under plain torchrun."""
    out_dir = tmp_path_factory.mktemp("undisturbed")
    argv = [BIN / "torchrun", "--nproc-per-node", 2, *dpo_runs.flags(out_dir)]
    done = run(*argv, env={"CUDA_VISIBLE_DEVICES": ""})
    assert done.returncode == 0, done.stderr
    return out_dir
