"""This node's own condition: what the detectors have found, and whether it is fit to join."""

import math
from collections import deque
from dataclasses import replace

from elasticd.agent.core import events, signs
from elasticd.agent.core.actions import Action, CheckHealth, SelfTest
from elasticd.agent.core.faults import Alarm, Finding, HealthPolicy, Remedy
from elasticd.agent.core.messages import Failure
from elasticd.agent.core.signs import Blame

_KEPT_ALARMS = 16
_BURST_S = 3.0  # one fault raises several Xids, and both NVML and the kernel log tell of each
_REPEAT_S = 600.0
_RECENT_S = 10.0
_MAX_REMEMBERED = 1024


class Condition:
    def __init__(self, policy: HealthPolicy) -> None:
        self._policy = policy
        self.alarms: tuple[Alarm, ...] = ()
        self.ailments: tuple[Finding, ...] = ()
        self.is_fit = False
        self._tests = 0  # tells the newest test's result from an outdated one's
        self._testing = False
        self._count = 0
        self._told_at: dict[tuple[str | None, str], float] = {}  # by GPU and kind
        self._acted: dict[str | None, tuple[float, Remedy]] = {}  # by GPU
        self._recent: deque[tuple[float, Finding]] = deque(maxlen=8)
        self.is_checking = False

    def observe(self, event: events.Event, generation: int, now: float) -> None:
        match event:
            case events.Found(finding):
                self._alarm(finding, generation, now)
            case events.Ailing(findings):
                self.ailments = findings[:_KEPT_ALARMS]
            case events.Checked():
                self.is_checking = False
            case events.Tested(number) if self._testing and number == self._tests:
                self.is_fit, self._testing = True, False

    def doubt(self) -> None:
        self.is_fit = self._testing = False

    def prove(self) -> list[Action]:
        if self.is_fit or self._testing:
            return []
        self._testing, self._tests = True, self._tests + 1
        self._acted.clear()
        return [SelfTest(self._tests)]

    def check(self) -> list[Action]:
        """A worker may fail before the detectors have seen why."""
        self.is_checking = True
        return [CheckHealth()]

    def explain(self, failure: Failure, now: float) -> Failure:
        """Adds what the failure's own words and the node's last findings say of whose it is."""
        lines = f"{failure.summary}\n{failure.detail}".splitlines()[-200:]
        cause = signs.root_cause(enumerate(lines))
        blame: Blame | None = cause[0].blame if cause and cause[0].blame is not Blame.NONE else None
        if blame is None and failure.is_exception:  # of a class that the script has named itself
            blame = Blame.USER
        found = [f for at, f in self._recent if now - at < _RECENT_S and f.blame is not Blame.NONE]
        # The kernel may have killed anybody's process.
        was_killed = "SIGKILL" in failure.summary or (
            cause and cause[0].cause == "dataloader_killed"
        )
        found = [finding for finding in found if was_killed or not finding.kind.endswith("_oom")]
        blame = next((f.blame for f in found if f.kind.endswith("_oom")), blame)
        detail = "\n".join([failure.detail, *(f"just before: {f.text}" for f in found)]).strip()
        return replace(failure, detail=detail, blame=blame)

    def _alarm(self, finding: Finding, generation: int, now: float) -> None:
        remedy, key = self._policy.remedy(finding), (finding.gpu, finding.kind)
        acted_at, worst = self._acted.get(finding.gpu, (-math.inf, Remedy.IGNORE))
        if not finding.foreign:
            self._recent.append((now, finding))
        if remedy > (worst if now < acted_at + _BURST_S else Remedy.IGNORE):
            self._acted[finding.gpu] = (now, remedy)
        elif now < self._told_at.get(key, -math.inf) + _REPEAT_S:
            return
        else:
            remedy = Remedy.IGNORE
        if len(self._told_at) >= _MAX_REMEMBERED:
            self._told_at.clear()
        self._told_at[key] = now
        self._count += 1
        alarms = [*self.alarms, Alarm(self._count, generation, finding, remedy)]
        if len(alarms) > _KEPT_ALARMS:
            alarms.remove(min(alarms[: _KEPT_ALARMS // 2], key=lambda alarm: alarm.remedy))
        self.alarms = tuple(alarms)
