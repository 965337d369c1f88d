"""What the daemon says on its console, or to systemd's journal."""

import json
import logging
import os

from elasticd.agent.logs.console import Console
from elasticd.agent.logs.router import Consoles
from elasticd.state.event_text import format_event
from elasticd.state.journal import JournalEntry
from elasticd.text import escape_controls

log = logging.getLogger(__name__)

_UNLOGGED_FINDING_KINDS = (
    "channel_cleanup",
    "xid_notice",
    "pcie_corrected",
    "cgroup_oom",
    "host_oom",
    "disk_low",
)
_WARNING_EVENT_TYPES = (
    *("incident", "checkpoint_failed", "finding", "suspect"),
    *("quarantined", "trouble", "config_refused", "code_changed", "rescue_failed", "stop_refused"),
)
_SYSLOG_PRIORITIES = {logging.ERROR: 3, logging.WARNING: 4}  # syslog's; the rest is 6


class ConsoleLogger(logging.Handler):
    def __init__(self, print_events: bool, use_journal: bool) -> None:
        super().__init__()
        stdout = Console(1)
        self.consoles = Consoles(stdout, stdout if os.path.sameopenfile(1, 2) else Console(2))
        self.last_events: dict[str, JournalEntry] = {}  # by type
        self._print_events = print_events
        self._logs_to_journald = use_journal and _is_journald_stream(2)
        logger = logging.getLogger("elasticd")
        logger.addHandler(self)
        logger.setLevel(logging.INFO)
        logger.propagate = False
        logging.getLogger("aiohttp").setLevel(logging.CRITICAL)  # a bad request is not news

    def emit(self, record: logging.LogRecord) -> None:
        text = escape_controls(self.format(record))
        if self._logs_to_journald:
            priority = _SYSLOG_PRIORITIES.get(record.levelno, 6)
            self.consoles.stderr.write_agent_message(
                "".join(f"<{priority}>{line}\n" for line in text.split("\n"))
            )
        else:
            self.consoles.stderr.write_agent_message(f"elasticd: {text}\n")

    def log_event(self, entry: JournalEntry, verdict: str | None) -> None:
        """`verdict` is the reason for which the job is ending, if it is."""
        if self._print_events:
            self.consoles.stderr.write_agent_message(json.dumps(entry) + "\n")
        elif self._should_log(entry, verdict):
            level = logging.WARNING if entry["type"] in _WARNING_EVENT_TYPES else logging.INFO
            log.log(level, "%s", format_event(entry))
        self.last_events[entry["type"]] = entry
        if entry["type"] == "checkpoint":
            self.last_events.pop("checkpoint_failed", None)

    def log_final_event(self) -> None:
        """Said after the workers' last output, so that it is the last line."""
        entry = self.last_events.get("job_ended") or self.last_events["agent_ended"]
        log.log(
            logging.ERROR if entry["state"] == "failed" else logging.INFO, "%s", format_event(entry)
        )

    def flush_consoles(self, timeout_s: float) -> None:
        self.consoles.stdout.flush(timeout_s)
        self.consoles.stderr.flush(timeout_s)

    def _should_log(self, entry: JournalEntry, verdict: str | None) -> bool:
        """The console hears of each trouble once. The journal has everything."""
        match entry["type"]:
            case "checkpoint":
                return "checkpoint_failed" in self.last_events
            case "restored":  # after a fault, `recovered` says the same
                return "incident" not in self.last_events
            case "finding":  # the kernel's log has many lines about other tenants
                return entry["kind"] not in _UNLOGGED_FINDING_KINDS
            case "checkpoint_failed":
                return bool(
                    entry["reason"] != self.last_events.get(entry["type"], {}).get("reason")
                )
            case "incident":  # one that is the verdict is said at the end
                return entry.get("evidence") != verdict
        return entry["type"] not in ("job_ended", "agent_ended")


def _is_journald_stream(fd: int) -> bool:
    """The variable is inherited, also by a process whose output goes elsewhere."""
    status = os.fstat(fd)
    return os.environ.get("JOURNAL_STREAM") == f"{status.st_dev}:{status.st_ino}"
