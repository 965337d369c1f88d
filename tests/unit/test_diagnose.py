"""The sample lines are constructed and model-labelled."""

import gzip
import json

import pytest

from elasticd import ctl
from elasticd.agent.core import signs
from elasticd.agent.core.faults import REMEDIES

CRASH = """\
step 41 loss 2.31
[rank0]: RuntimeError: [gloo/transport/tcp/pair.cc:547] Connection closed by peer [10.1.0.9]:4410
[rank3]: torch.AcceleratorError: CUDA error: an illegal memory access was encountered
Dec 24 03:11:09 node7 kernel: NVRM: Xid (PCI:0001:DB:00): 79, GPU has fallen off the bus.
torch.distributed.elastic.multiprocessing.errors.ChildFailedError:
"""
LINES = {
    "gpu": [
        "[88.1] NVRM: Xid (0000:03:00): 48, An uncorrectable double bit error (DBE)",
        "NVRM: Xid (PCI:0000:cb:00 GPU-I:05): 95, pid=9, name=a b, Uncontained: FBHUB",
        "NVRM: Xid (PCI:0000:cb:00): 145, RLW_REMAP Fatal XC0 i0 Link 03",
        "NVRM: Xid (PCI:0000:cb:00): 154, action changed from 0x0 (None) to 0x1 (Reset)",
        "node3: RuntimeError: CUDA error: uncorrectable ECC error encountered",
    ],
    "node": [
        "Out of memory: Killed process 5 (pt_main_thread) total-vm:1kB",
        "nvidia-nvswitch0: SXid (PCI:0000:05:00.0): 22003, Fatal, Link 9",
        "EDAC MC1: 2 UE memory read error on DIMM_B1",
        "ERROR: Unexpected bus error. This might be caused by insufficient shared memory (shm).",
    ],
    "network": ["h:1:2 [3] NCCL WARN NET/IB: Got completion from peer 10.0.0.2 with status=12"],
    "storage": ["OSError: [Errno 122] Disk quota exceeded", "nfs: server fs1 not responding"],
    "user": [
        "NVRM: Xid (PCI:0000:cb:00): 31, Ch 00000009, MMU Fault",
        "Memory cgroup out of memory: Killed process 5 (python)",
        "[rank1]: torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB",
        "[default2]:KeyError: 'chosen'",
    ],
    "peer": ["[Rank 5] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=3)"],
    "none": [
        "NVRM: Xid (PCI:0000:cb:00): 45, pid=9, Ch 00000010",
        "NVRM: Xid (PCI:0000:cb:00): 154, action changed from 0x1 (Reset) to 0x0 (None)",
        "NVRM: Xid (PCI:0000:cb:00): 999, unheard of",
        "nvidia-nvswitch0: SXid (PCI:0000:05:00.0): 12028, Non-fatal, Link 9",
        "WARNING urllib3: Retrying after ConnectionError: reset",
        "eval: mean_squared_error=0.2",
    ],
}


@pytest.fixture
def diagnose(tmp_path, capsys):
    def run(data):
        (tmp_path / "log").write_bytes(data)
        assert ctl.main(["diagnose", str(tmp_path / "log"), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return run


@pytest.mark.parametrize(("blame", "line"), [(b, line) for b in LINES for line in LINES[b]])
def test_a_line_has_its_blame(diagnose, blame, line):
    assert diagnose(line.encode())["blame"] == blame


@pytest.mark.parametrize(
    "save",
    [
        str.encode,
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: gzip.compress(text.encode())[:-6],
        lambda text: b"\xff\0 9%\r\x1b[31m" * 30_000 + text.encode(),
    ],
    ids=["plain", "windows", "wide", "cut archive", "progress bar"],
)
def test_the_cause_comes_before_its_symptoms(diagnose, save):
    found = diagnose(save(CRASH))
    assert (found["blame"], found["xid"], found["line"]) == ("gpu", 79, 4)


def test_an_empty_log_has_no_fault_and_a_missing_one_is_named(diagnose, capsys):
    assert diagnose(b"")["cause"] == "no_fault_found"
    assert ctl.main(["diagnose", "lost.log"]) == 1
    assert "cannot read lost.log" in capsys.readouterr().err


def test_every_xid_has_a_remedy_and_no_applications_sidelines_a_gpu():
    for sign in signs.XIDS.values():
        assert REMEDIES[sign.cause].name in ("IGNORE", "RESTART") or sign.blame is not signs.USER
