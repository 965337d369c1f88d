"""What the daemon says on its console, or to systemd's journal."""

import json
import logging
import os

from elasticd.agent.workers.console import Console
from elasticd.agent.workers.logs import Consoles
from elasticd.journal import Entry
from elasticd.narrate import narrate
from elasticd.text import printable

log = logging.getLogger(__name__)

_NO_NEWS = ("channel_cleanup", "xid_notice", "pcie_corrected", "cgroup_oom", "host_oom", "disk_low")
_WARNINGS = (
    *("incident", "checkpoint_failed", "finding", "suspect"),
    *("quarantined", "trouble", "config_refused", "code_changed", "rescue_failed", "stop_refused"),
)
_PRIORITIES = {logging.ERROR: 3, logging.WARNING: 4}  # syslog's; the rest is 6


class Voice(logging.Handler):
    def __init__(self, print_events: bool, use_journal: bool) -> None:
        super().__init__()
        stdout = Console(1)
        self.consoles = Consoles(stdout, stdout if os.path.sameopenfile(1, 2) else Console(2))
        self.last: dict[str, Entry] = {}  # by type
        self._print_events = print_events
        self._has_priorities = use_journal and _is_journal(2)
        logger = logging.getLogger("elasticd")
        logger.addHandler(self)
        logger.setLevel(logging.INFO)
        logger.propagate = False
        logging.getLogger("aiohttp").setLevel(logging.CRITICAL)  # a bad request is not news

    def emit(self, record: logging.LogRecord) -> None:
        text = printable(self.format(record))
        if self._has_priorities:
            priority = _PRIORITIES.get(record.levelno, 6)
            self.consoles.stderr.say("".join(f"<{priority}>{line}\n" for line in text.split("\n")))
        else:
            self.consoles.stderr.say(f"elasticd: {text}\n")

    def tell(self, entry: Entry, verdict: str | None) -> None:
        """`verdict` is the reason for which the job is ending, if it is."""
        if self._print_events:
            self.consoles.stderr.say(json.dumps(entry) + "\n")
        elif self._is_news(entry, verdict):
            level = logging.WARNING if entry["type"] in _WARNINGS else logging.INFO
            log.log(level, "%s", narrate(entry))
        self.last[entry["type"]] = entry
        if entry["type"] == "checkpoint":
            self.last.pop("checkpoint_failed", None)

    def conclude(self) -> None:
        """Said after the workers' last output, so that it is the last line."""
        entry = self.last.get("job_ended") or self.last["agent_ended"]
        log.log(logging.ERROR if entry["state"] == "failed" else logging.INFO, "%s", narrate(entry))

    def drain(self, timeout_s: float) -> None:
        self.consoles.stdout.flush(timeout_s)
        self.consoles.stderr.flush(timeout_s)

    def _is_news(self, entry: Entry, verdict: str | None) -> bool:
        """The console hears of each trouble once. The journal has everything."""
        match entry["type"]:
            case "checkpoint":
                return "checkpoint_failed" in self.last
            case "restored":  # after a fault, `recovered` says the same
                return "incident" not in self.last
            case "finding":  # the kernel's log has many lines about other tenants
                return entry["kind"] not in _NO_NEWS
            case "checkpoint_failed":
                return bool(entry["reason"] != self.last.get(entry["type"], {}).get("reason"))
            case "incident":  # one that is the verdict is said at the end
                return entry.get("evidence") != verdict
        return entry["type"] not in ("job_ended", "agent_ended")


def _is_journal(fd: int) -> bool:
    """The variable is inherited, also by a process whose output goes elsewhere."""
    status = os.fstat(fd)
    return os.environ.get("JOURNAL_STREAM") == f"{status.st_dev}:{status.st_ino}"
