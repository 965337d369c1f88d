"""Unmodified torchrun with elasticd's etcd-v3 rendezvous handler."""

import pytest

from tests.cluster import ALL_REDUCES, Job
from tests.harness import BIN, Agent

pytestmark = pytest.mark.full


@pytest.fixture
def torchruns(launcher, etcd):
    class Torchruns(Job):
        def start(self, name):
            argv = [BIN / "torchrun", *self._flags, *self._command]
            self.nodes[name] = Agent(argv, launcher.folder, name, launcher.folder, {})
            launcher.agents.append(self.nodes[name])

    flags = ["--rdzv-backend=etcd-v3", f"--rdzv-endpoint={etcd.endpoints}", "--rdzv-id=job"]
    flags += ["--nnodes=1:2", "--max-restarts=3", "--rdzv-conf=last_call_timeout=0"]
    return Torchruns(launcher, flags, [launcher.script(ALL_REDUCES)])


def test_torchrun_grows_loses_its_first_node_and_finishes(launcher, torchruns):
    torchruns.start("a")
    launcher.notes(1, total=1)
    torchruns.start("b")
    launcher.notes(2, total=3)
    torchruns.kill("a")
    launcher.notes(2, total=1)
    launcher.touch("finish")
    torchruns["b"].wait()
