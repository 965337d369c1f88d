"""`elasticctl top`. It waits for a daemon that is restarting."""

import itertools
import time

from rich.console import Console, Group
from rich.live import Live
from rich.text import Text

from elasticd import client, journal, status_table
from elasticd.narrate import narrate
from elasticd.state_dir import StateDir
from elasticd.text import moment, printable

_EVENTS = 8


def watch(home: StateDir, interval_s: float, updates: int | None) -> None:
    client.status(home)  # an error at once, if there is no daemon
    console = Console(highlight=False)
    with Live(console=console, screen=console.is_terminal, auto_refresh=False) as live:
        for turn in itertools.islice(itertools.count(), updates):
            time.sleep(interval_s if turn else 0)
            if console.is_terminal:
                live.update(_frame(home), refresh=True)
            else:
                console.print(_frame(home), "")


def _frame(home: StateDir) -> Group:
    try:
        status = status_table.view(client.status(home))
    except client.ClientError as error:
        status = Group(Text(printable(str(error)), "red"))
    lines = [
        Text(f"{moment(entry['time'])}  {narrate(entry).splitlines()[0]}", no_wrap=True)
        for entry in journal.tail(home.journal)[-_EVENTS:]
    ]
    return Group(Text(moment(time.time()), "dim"), status, "", *lines)
