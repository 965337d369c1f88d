"""Journal entries as text."""

from elasticd.state.event_text import format_event


def test_a_workers_text_cannot_drive_the_terminal():
    incident = {"type": "incident", "generation": 1, "action": "restart"}
    text = format_event({**incident, "evidence": "a\x1b[2J\rb\x9b\nc"})
    assert text == "generation 1: a\\x1b[2J\\rb\\x9b; restarting\n    c"


def test_an_entry_from_another_release_is_shown_by_its_type():
    assert format_event({"type": "rolled_back", "generation": 1, "step": 5}) == "rolled_back"
    assert format_event({"type": "recovered", "generation": 1, "seconds": None}) == "recovered"
