"""The launchers that are compared. `make peers` installs those that torch does not bring."""

import contextlib
import os
import signal
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

from tests.cluster import send

BIN = Path(sys.executable).parent
PEERS = Path(os.environ.get("ELASTICD_PEERS", Path(__file__).parent.parent / ".peers"))
NVIDIA, DLROVER, TORCHFT = (PEERS / name / "bin" for name in ("nvidia", "dlrover", "torchft"))

# Without this, torchrun's restarted workers find the last generation's keys and get stuck.
FRESH_STORE = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
_OFTEN = "--monitor-interval=0.01"
# A forked worker keeps the threads of the launcher's torch, and ignores the value that it is given.
FORK_ENV = FRESH_STORE | {"OMP_NUM_THREADS": "1"}
FORK = ["--run-path", "--start-method=fork", _OFTEN]
_FT_LAUNCHER = ["--nnodes=1", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
_FT_LAUNCHER += ["--ignore-missing-fault-tol-cfg"]
# Its agent needs a master beside it. It kills every orphaned torchelastic worker that it can see,
# so it gets a pid namespace of its own.
_DLROVER = """
    "$0"/python -m dlrover.python.master.main --platform local --port 29677 --node_num 1 \
        --job_name job &
    DLROVER_MASTER_ADDR=127.0.0.1:29677 ELASTIC_JOB_NAME=job NODE_RANK=0 "$0"/dlrover-run "$@"
"""
_APART = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc", "sh", "-c"]


@dataclass(frozen=True)
class Peer:
    program: Path
    argv: list[object]
    env: dict[str, str]


def _peer(program: Path, *flags: object, env: dict[str, str] = FRESH_STORE) -> Peer:
    return Peer(program, [program, *flags], env)


def _dlrover(*flags: object, env: dict[str, str] = FRESH_STORE) -> Peer:
    argv = [*_APART, _DLROVER, DLROVER, "--nnodes=1", *flags]
    return Peer(DLROVER / "dlrover-run", argv, env)


PLAIN_TORCHRUN = _peer(BIN / "torchrun", "--standalone", env={})
LAUNCHERS = {
    "elasticd": _peer(BIN / "elasticd", "run", "--metrics-addr=127.0.0.1:0", env={}),
    "torchrun": _peer(BIN / "torchrun", "--standalone"),
    "torchrun, tuned": _peer(BIN / "torchrun", "--standalone", *FORK, env=FORK_ENV),
    "ft_launcher": _peer(NVIDIA / "ft_launcher", *_FT_LAUNCHER),
    # In fork mode it ends at the first failure, on an attribute that torch 2.13 does not have.
    "ft_launcher, tuned": _peer(NVIDIA / "ft_launcher", *_FT_LAUNCHER, _OFTEN),
    "dlrover-run": _dlrover(),
    "dlrover-run, tuned": _dlrover(*FORK, env=FORK_ENV),
}


def installed(only: str = "") -> dict[str, Peer]:
    """elasticd, and those whose name has one of the words in `only`, given as a,b."""
    return {
        name: peer
        for name, peer in LAUNCHERS.items()
        if peer.program.exists() and (name == "elasticd" or any(map(name.count, only.split(","))))
    }


@contextlib.contextmanager
def launched(
    argv: Sequence[object], env: Mapping[str, str], folder: Path
) -> Iterator[psutil.Popen]:
    root = psutil.Popen(
        list(map(str, argv)),
        env={**os.environ, **env, "XDG_STATE_HOME": str(folder), "TMPDIR": str(folder)},
        cwd=folder,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )
    try:
        yield root
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            send(tree(root).values(), signal.SIGKILL)
        root.wait()


def tree(root: psutil.Process) -> dict[int, psutil.Process]:
    """By the pid that each knows itself by, which differs in a pid namespace."""
    found = {}
    for process in (root, *root.children(recursive=True)):
        with contextlib.suppress(OSError):
            status = Path(f"/proc/{process.pid}/status").read_text()
            found[int(status.partition("NSpid:")[2].partition("\n")[0].split()[-1])] = process
    return found
