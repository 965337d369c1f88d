"""Our own parsers, on anything. See also test_codec.py, test_lint.py and test_foreign.py."""

import contextlib
import gzip
import json
import os
from dataclasses import fields

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from elasticd.agent.core.diagnosis import log_patterns
from elasticd.agent.core.model import faults
from elasticd.agent.runtime.ipc import framing
from elasticd.checks import log_analysis
from elasticd.config import toml_file
from elasticd.ctl.views import report
from elasticd.errors import UsageError
from elasticd.state import journal
from elasticd.state.directory import StateDir
from elasticd.state.event_text import format_event
from elasticd.trainer import Checkpointer, CheckpointError

JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=9),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3)
    ),
    max_leaves=6,
)
LOG_WORDS = [
    "NVRM: Xid (PCI:0000:3b:00): ",
    "79",
    "9" * 5000,
    ", ",
    "NCCL WARN ",
    "Traceback",
    "\r",
]
LOG_WORDS += ["SXid (PCI:", "Out of memory: Killed process ", "CUDA error: ", "\x1b[", "\n", "0x"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzz")


@given(st.data(), st.sampled_from(framing.IpcMessage.__subclasses__()), JSON, st.binary(max_size=9))
def test_a_wire_message_is_well_typed_or_refused(data, kind, name, junk):
    content = {
        kind.wire_names.get(field.name, field.name): data.draw(JSON) for field in fields(kind)
    }
    for body in ({"type": kind.wire_tag, **content}, {"type": name}, name):
        for raw in (json.dumps(body).encode(), json.dumps(body).encode()[:-1] + junk):
            with contextlib.suppress(framing.IpcProtocolError):
                message = framing.decode(raw)
                assert message is None or framing.encode(message).endswith(b"}")


@given(st.lists(st.sampled_from(LOG_WORDS) | st.text(max_size=5)).map("".join), st.booleans())
def test_any_log_has_a_diagnosis(folder, text, is_zipped):
    data = text.encode(errors="replace")
    (folder / "log").write_bytes(gzip.compress(data)[:-3] if is_zipped else data)
    assert log_analysis.analyze_log(str(folder / "log"))["blame"] in {
        blame.value for blame in faults.FaultDomain
    }
    sign = log_patterns.classify_kernel_line(text[:500])
    assert sign is None or sign.cause.isidentifier()


@given(
    st.dictionaries(
        st.sampled_from(list(toml_file.KEYS)), JSON.filter(lambda v: v is not None), max_size=3
    )
)
def test_any_config_is_taken_or_explained(folder, values):
    values.pop("job.python", None)  # that would be run
    lines = (f"{key} = {json.dumps(value)}".replace('": ', '" = ') for key, value in values.items())
    (folder / "a.toml").write_text("\n".join(["format = 1", *lines]))
    with contextlib.suppress(UsageError):
        assert toml_file.load(folder / "a.toml", {"PATH": ""}).job_digest


@given(st.binary(max_size=30), JSON)
def test_a_journal_with_any_line_in_it_still_makes_a_report(folder, junk, value):
    entry = {"time": 1, "type": "agent_started", "generation": 0, "job": "a", "state_dir": "b"}
    lines = [json.dumps(one).encode() for one in (entry, value, entry | {"type": value})]
    (folder / "journal.jsonl").write_bytes(b"\n".join([*lines, junk]))
    assert format_event(journal.read(folder / "journal.jsonl")[0]).startswith("job a")
    assert "<h1>a</h1>" in report.render_html(report.collect_data(StateDir(folder)))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    model = torch.nn.Linear(3, 3)
    with Checkpointer(directory := tmp_path_factory.mktemp("saved"), {"model": model}) as one:
        one.step_done(1)
    files = {path: path.read_bytes() for path in directory.glob("step-*/*")}
    return directory, files, model.weight.detach().clone()


@given(st.data(), st.binary(max_size=4) | JSON.map(lambda value: json.dumps(value).encode()))
def test_a_damaged_manifest_or_shard_never_restores_anything_else(saved, data, junk):
    directory, files, weight = saved
    for path, content in files.items():
        path.write_bytes(content)
    path = data.draw(st.sampled_from(sorted(files)))
    start = data.draw(st.integers(0, len(files[path])))
    end = data.draw(st.sampled_from([start, start + len(junk), len(files[path])]))
    path.write_bytes(files[path][:start] + junk + files[path][end:])
    model = torch.nn.Linear(3, 3)
    with contextlib.suppress(CheckpointError), Checkpointer(directory, {"model": model}) as one:
        assert (one.restore(), model.weight.equal(weight)) == (1, True)
    assert os.path.exists(path)
