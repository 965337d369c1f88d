"""`elasticctl top`. It waits for a daemon that is restarting."""

import itertools
import time

from rich.console import Console, Group
from rich.live import Live
from rich.text import Text

from elasticd.ctl import client
from elasticd.ctl.views import status_table
from elasticd.state import journal
from elasticd.state.directory import StateDir
from elasticd.state.event_text import format_event
from elasticd.text import escape_controls, format_time

_MAX_EVENTS = 8


def show_live_status(home: StateDir, interval_s: float, updates: int | None) -> None:
    client.status(home)  # an error at once, if there is no daemon
    console = Console(highlight=False)
    with Live(console=console, screen=console.is_terminal, auto_refresh=False) as live:
        for turn in itertools.islice(itertools.count(), updates):
            time.sleep(interval_s if turn else 0)
            if console.is_terminal:
                live.update(_render_frame(home), refresh=True)
            else:
                console.print(_render_frame(home), "")


def _render_frame(home: StateDir) -> Group:
    try:
        status = status_table.render_status(client.status(home))
    except client.ClientError as error:
        status = Group(Text(escape_controls(str(error)), "red"))
    lines = [
        Text(f"{format_time(entry['time'])}  {format_event(entry).splitlines()[0]}", no_wrap=True)
        for entry in journal.tail(home.journal)[-_MAX_EVENTS:]
    ]
    return Group(Text(format_time(time.time()), "dim"), status, "", *lines)
