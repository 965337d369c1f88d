"""The job's training library may be of another release than the agent, and must understand it."""

import dataclasses
import importlib
import json
import pkgutil
import subprocess
import sys

import pytest

from elasticd.agent.runtime import ipc
from elasticd.agent.runtime.ipc import framing

KEY = {"generation": 1, "step": 2}
# Every message between the agent and the training library in release 0.1.0: its class today, its
# tag, and a value for each key. Add to this table, but never change a tag or a key.
RELEASED = {
    "Hello": ("Hello", {"process": "token"}),
    # The key "paces" is left out: only the probe read it, and that is the agent's own code.
    "RankAssignment": ("Assign", {"run": "r", "generation": 1, "env": {"RANK": "0"}}),
    "BeginPhase": ("PhaseBegan", {"token": 1, "name": "eval", "timeout_s": 2.5}),
    "EndPhase": ("PhaseEnded", {"token": 1}),
    "GiveUpRequest": ("GaveUp", {"reason": "bad flag", "status": 2}),
    "TrainingResumed": ("Resumed", {"step": 1, "tier": "memory"}),
    "StepCompleted": ("Stepped", {"step": 1, "stalled_s": 2.5}),
    "CheckpointSaved": ("Saved", {"step": 1}),
    "FunctionEntered": ("Entered", {"timeout_s": 2.5}),
    "FunctionRaised": ("Faltered", {"at": 2.5, "summary": "s", "traceback": "t"}),
    "ReraiseException": ("Raise", {}),
    "InterruptFunction": ("Unwind", {}),
    "FunctionInterrupted": ("Unwound", {}),
    "NotReusable": ("Unfit", {"reason": "leak"}),
    "OpenSession": (
        "Open",
        {"directory": "/d", "rank": 1, "world_size": 2, "keep": 3, "writer_args": ["a"]},
    ),
    "SessionOpened": ("Opened", {"is_admitted": True, "node": "a"}),
    "DescribeCheckpointer": (
        "Describe",
        {"staging": "/s", "period_s": 2.5, "start": 1, "disk_step": 2},
    ),
    "RequestBuffers": ("NeedSlots", {"size": 1}),
    "GrantBuffer": ("Lend", {"slot": 1, "size": 2}),
    "BufferFilled": (
        "Filled",
        {"slot": 1, "step": 2, "final": True, "due": False, "size": 3, "floats": [[4]], "every": 5},
    ),
    "SnapshotSkipped": ("Skipped", {"step": 1}),
    "RankPlan": (
        "Orders",
        {
            "every": 1,
            "is_full": True,
            "call": 2,
            "call_step": 3,
            "call_stops": True,
            "durable_step": 4,
            "failure": "slow",
            "fatal": "full",
            "is_dismissed": True,
        },
    ),
    "BarrierReached": ("Holding", {"call": 1, "passed": 2}),
    "ReadyToStop": ("Parked", {}),
    "ListSnapshots": ("Find", {}),
    "SnapshotList": ("Found", {"snapshots": [KEY]}),
    "FetchShard": ("Fetch", {"key": KEY, "rank": 1, "node": "a", "ranges": [[0, 8]]}),
    "ShardFetched": ("Fetched", {"error": "e"}),
    "ReportCorruption": ("Spoilt", {"key": KEY, "rank": 1, "node": "a"}),
    "ReportFinding": ("Trouble", {"kind": "k", "text": "t"}),
    "WriterReady": ("WriterReady", {}),
    "WriteShard": ("Write", {"ticket": 1, "size": 2, "folder": "/d", "keep": 3}),
    "ShardWritten": (
        "Written",
        {"ticket": 1, "committed": True, "error": "e", "is_fenced": True, "is_damaged": True},
    ),
}


def body_of(tag, values):
    return json.dumps({"type": tag, **values}).encode()


@pytest.mark.parametrize("class_name", RELEASED)
def test_a_released_message_is_read_and_written_with_the_same_tag_and_keys(class_name):
    tag, values = RELEASED[class_name]
    message = framing.decode(body_of(tag, values))
    assert type(message).__name__ == class_name
    written = json.loads(framing.encode(message)[framing.HEADER.size :])
    assert {key: written.get(key) for key in ["type", *values]} == {"type": tag, **values}


def test_every_module_with_messages_is_listed_and_renames_only_its_fields():
    defining_modules = set()
    for info in pkgutil.iter_modules(ipc.__path__):
        module = importlib.import_module(f"{ipc.__name__}.{info.name}")
        for message_type in framing.IpcMessage.__subclasses__():
            if message_type.__module__ == module.__name__:
                defining_modules.add(info.name)
                names = {field.name for field in dataclasses.fields(message_type)}
                assert message_type.wire_names.keys() <= names, message_type
    assert defining_modules == set(framing.MESSAGE_MODULES)


def test_a_reader_knows_a_type_whose_module_it_has_not_imported():
    program = (
        "import sys; from elasticd.agent.runtime.ipc import framing;"
        "assert not any(name.endswith('snapshot_messages') for name in sys.modules);"
        f"print(type(framing.decode({body_of('Parked', {})!r})).__name__)"
    )
    output = subprocess.check_output([sys.executable, "-c", program], text=True, timeout=60)
    assert output == "ReadyToStop\n"


def test_two_types_cannot_share_a_tag():
    framing.decode(body_of("Parked", {}))
    with pytest.raises(TypeError, match="Clash and ReadyToStop have the same tag"):
        type("Clash", (framing.IpcMessage,), {}, tag="Parked")
