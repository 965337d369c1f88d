"""The launchers that are compared. `make peers` installs those that torch does not bring."""

import os
import sys
from dataclasses import dataclass, field
from pathlib import Path

BIN = Path(sys.executable).parent
PEERS = Path(os.environ.get("ELASTICD_PEERS", Path(__file__).parent.parent / ".peers"))
NVIDIA, DLROVER = PEERS / "nvidia" / "bin", PEERS / "dlrover" / "bin"

# Without this, torchrun's restarted workers find the last generation's keys and get stuck.
FRESH_STORE = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
FORK = ["--run-path", "--start-method=fork", "--monitor-interval=0.01"]
_C10D = ["--nnodes=1", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
# Its agent needs a master beside it. It kills every orphaned torchelastic worker that it can see,
# so it gets a pid namespace of its own.
_DLROVER = """
    {bin}/python -m dlrover.python.master.main --platform local --port 29677 --node_num 1 \
        --job_name job &
    DLROVER_MASTER_ADDR=127.0.0.1:29677 ELASTIC_JOB_NAME=job NODE_RANK=0 {bin}/dlrover-run "$@"
"""
_APART = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc", "sh", "-c"]


@dataclass(frozen=True)
class Peer:
    program: Path
    argv: list[object]
    env: dict[str, str] = field(default_factory=dict)


def _peer(program: Path, *flags: object, env: dict[str, str] = FRESH_STORE) -> Peer:
    return Peer(program, [program, *flags], env)


def _dlrover(*flags: object) -> Peer:
    argv = [*_APART, _DLROVER.format(bin=DLROVER), "-", "--nnodes=1", *flags]
    return Peer(DLROVER / "dlrover-run", argv, FRESH_STORE)


LAUNCHERS = {
    "torchrun": _peer(BIN / "torchrun", "--standalone"),
    "torchrun, tuned": _peer(BIN / "torchrun", "--standalone", *FORK),
    "ft_launcher": _peer(NVIDIA / "ft_launcher", *_C10D, "--ignore-missing-fault-tol-cfg"),
    "ft_launcher, tuned": _peer(
        NVIDIA / "ft_launcher", *_C10D, "--ignore-missing-fault-tol-cfg", *FORK
    ),
    "dlrover-run": _dlrover(),
    "dlrover-run, tuned": _dlrover(*FORK),
    "elasticd": _peer(BIN / "elasticd", "run", "--metrics-addr=127.0.0.1:0", env={}),
}


def installed() -> dict[str, Peer]:
    return {name: peer for name, peer in LAUNCHERS.items() if peer.program.exists()}
