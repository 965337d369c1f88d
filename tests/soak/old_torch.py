"""A job on a real torch 2.1, whose TCPStore client lacks the handshake of later releases.

`make soak` runs this file with pytest. The other suites leave it out, because it installs torch.
"""

import shutil

from tests.e2e.test_oldest_torch import micromamba_command
from tests.harness import free_port, run

# Its first attempt fails once the ranks have met, so that the second needs a new store.
MEETS_TWICE = """
    import datetime, torch, torch.distributed as dist
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=100))
    dist.all_reduce(total := torch.ones(1))
    note(total=total.item(), version=torch.__version__)
    dist.barrier()
    os._exit(0 if ATTEMPT else 3)
"""


def test_a_job_whose_torch_lacks_the_stores_handshake_starts_and_restarts(launcher, tmp_path):
    folder = tmp_path / "torch-2.1"
    try:
        done = run(*micromamba_command(folder, "3.11", "2.1.2"))
        assert done.returncode == 0, done.stdout + done.stderr
        flags = ["--python", folder / "env/bin/python", "--master-port", free_port()]
        launcher.start(*flags, "--max-restarts", 1, launcher.script(MEETS_TWICE), workers=2).wait()
    finally:
        shutil.rmtree(folder, ignore_errors=True)
    seen = [(note["total"], note["version"][:5]) for note in launcher.notes()]
    assert seen == [(2, "2.1.2")] * 4
