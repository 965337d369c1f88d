import pytest

from tests import dpo_runs
from tests.cluster import Etcd
from tests.harness import BIN, free_port, run


@pytest.fixture(scope="session")
def undisturbed(tmp_path_factory):
    """The `out_dir` of a DPO run on 2 ranks, under plain torchrun."""
    out_dir = tmp_path_factory.mktemp("undisturbed")
    argv = [BIN / "torchrun", "--nproc-per-node", 2, *dpo_runs.flags(out_dir)]
    done = run(*argv, env={"CUDA_VISIBLE_DEVICES": ""})
    assert done.returncode == 0, done.stderr
    return out_dir


@pytest.fixture
def etcd(tmp_path):
    with Etcd(tmp_path) as etcd:
        yield etcd


@pytest.fixture(params=["c10d", pytest.param("etcd", marks=pytest.mark.full)])
def rendezvous(request):
    """The flags for each rendezvous backend."""
    is_etcd = request.param == "etcd"
    endpoint = request.getfixturevalue("etcd").endpoints if is_etcd else f"127.0.0.1:{free_port()}"
    return ["--rdzv-backend", request.param, "--rdzv-endpoint", endpoint, "--rdzv-id", "job"]
