"""Renders the report from a journal with arbitrary lines in it."""

import json

from hypothesis import given, settings
from hypothesis import strategies as st

from elasticd.ctl.views import report
from elasticd.state import journal
from elasticd.state.directory import StateDir
from elasticd.state.event_text import format_event
from tests.strategies import JSON_VALUES


@settings(max_examples=30)
@given(junk=st.binary(max_size=30), value=JSON_VALUES)
def test_a_journal_with_any_line_in_it_still_makes_a_report(tmp_path_factory, junk, value):
    directory = tmp_path_factory.mktemp("state")
    entry = {"time": 1, "type": "agent_started", "generation": 0, "job": "a", "state_dir": "b"}
    lines = [json.dumps(item).encode() for item in (entry, value, entry | {"type": value})]
    (directory / "journal.jsonl").write_bytes(b"\n".join([*lines, junk]))
    assert "job a" in format_event(journal.read(directory / "journal.jsonl")[0])
    assert "<h1>a</h1>" in report.render_html(report.collect_data(StateDir(directory)))
