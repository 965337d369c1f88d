"""Prints the daemon's log messages and events on the console, or for journald."""

import json
import logging
import os

from elasticd.agent.core.journal_events import EndedEntry, IncidentEntry, JournalEntry
from elasticd.agent.logs.console import Console
from elasticd.agent.logs.router import Consoles
from elasticd.state.event_text import format_event
from elasticd.text import escape_controls

log = logging.getLogger(__name__)

# On a shared host, these findings are frequent and often concern other programs.
_UNLOGGED_FINDING_KINDS = (
    "channel_cleanup",
    "xid_notice",
    "pcie_corrected",
    "cgroup_oom",
    "host_oom",
    "disk_low",
)
_WARNING_EVENT_TYPES = (
    "incident",
    "checkpoint_failed",
    "finding",
    "suspect",
    "quarantined",
    "trouble",
    "config_refused",
    "code_changed",
    "rescue_failed",
    "stop_refused",
)
_SYSLOG_PRIORITIES = {logging.ERROR: 3, logging.WARNING: 4}
_SYSLOG_INFO = 6


class ConsoleLogger(logging.Handler):
    """The handler of the `elasticd` logger. It also decides which events the console shows."""

    def __init__(self, print_events: bool, use_journal: bool) -> None:
        super().__init__()
        stdout = Console(1)
        self.consoles = Consoles(stdout, stdout if os.path.sameopenfile(1, 2) else Console(2))
        self.last_incident: IncidentEntry | None = None
        self._save_problem: str | None = None
        self._final_entry: EndedEntry | None = None
        self._print_events = print_events
        self._logs_to_journald = use_journal and _is_journald_stream(2)
        logger = logging.getLogger("elasticd")
        logger.addHandler(self)
        logger.setLevel(logging.INFO)
        logger.propagate = False
        # aiohttp would log a traceback for each malformed request.
        logging.getLogger("aiohttp").setLevel(logging.CRITICAL)

    def emit(self, record: logging.LogRecord) -> None:
        text = escape_controls(self.format(record))
        if self._logs_to_journald:
            priority = _SYSLOG_PRIORITIES.get(record.levelno, _SYSLOG_INFO)
            message = "".join(f"<{priority}>{line}\n" for line in text.split("\n"))
        else:
            message = f"elasticd: {text}\n"
        self.consoles.stderr.write_agent_message(message)

    def reset_events(self) -> None:
        """Forgets the previous agent's events."""
        self.last_incident = self._save_problem = self._final_entry = None

    def log_event(self, entry: JournalEntry, end_reason: str | None) -> None:
        """Shows an event if it is new information. `end_reason` is set while the job is ending."""
        if self._print_events:
            self.consoles.stderr.write_agent_message(json.dumps(entry) + "\n")
        elif self._should_log(entry, end_reason):
            level = logging.WARNING if entry["type"] in _WARNING_EVENT_TYPES else logging.INFO
            log.log(level, "%s", format_event(entry))
        match entry["type"]:
            case "incident":
                self.last_incident = entry
            case "checkpoint":
                self._save_problem = None
            case "checkpoint_failed":
                self._save_problem = entry["reason"]
            case "job_ended" | "agent_ended":
                self._final_entry = entry

    def log_final_event(self) -> None:
        """Shows how the job ended. Runs after the workers' last output, to be the last line."""
        if entry := self._final_entry:
            level = logging.ERROR if entry["state"] == "failed" else logging.INFO
            log.log(level, "%s", format_event(entry))

    def flush_consoles(self, timeout_s: float) -> None:
        self.consoles.stdout.flush(timeout_s)
        self.consoles.stderr.flush(timeout_s)

    def _should_log(self, entry: JournalEntry, end_reason: str | None) -> bool:
        """Returns whether to show an event. The console shows each problem only once."""
        match entry["type"]:
            case "checkpoint":
                return self._save_problem is not None
            case "checkpoint_failed":
                return entry["reason"] != self._save_problem
            case "restored":  # after a fault, the "recovered" event has the same facts
                return self.last_incident is None
            case "finding":
                return entry["kind"] not in _UNLOGGED_FINDING_KINDS
            case "incident":  # the final event repeats the incident that ended the job
                return entry["evidence"] != end_reason
        return entry["type"] not in ("job_ended", "agent_ended")


def _is_journald_stream(fd: int) -> bool:
    """Returns whether `fd` leads to journald. A redirected process inherits JOURNAL_STREAM too."""
    status = os.fstat(fd)
    return os.environ.get("JOURNAL_STREAM") == f"{status.st_dev}:{status.st_ino}"
