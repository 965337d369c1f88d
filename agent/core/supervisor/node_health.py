"""This node's own condition: what the detectors have found, and whether it is fit to join."""

import math
from collections import deque

from elasticd.agent.core import events
from elasticd.agent.core.actions import Action, CheckHealth, RunSelfTest
from elasticd.agent.core.diagnosis import log_patterns
from elasticd.agent.core.messages import WorkerFailure
from elasticd.agent.core.model import replace
from elasticd.agent.core.model.faults import (
    FaultAction,
    FaultDomain,
    Finding,
    HealthPolicy,
    ReportedFinding,
)

_MAX_REPORTED_FINDINGS = 16
_BURST_S = 3.0  # one fault raises several Xids, and both NVML and the kernel log tell of each
_REPORT_INTERVAL_S = 600.0
_RECENT_S = 10.0
_MAX_REPORT_TIMES = 1024


class NodeHealth:
    def __init__(self, policy: HealthPolicy) -> None:
        self._policy = policy
        self.reported_findings: tuple[ReportedFinding, ...] = ()
        self.active_findings: tuple[Finding, ...] = ()
        self.has_passed_self_test = False
        self._self_test_number = 0  # tells the newest test's result from an outdated one's
        self._is_testing = False
        self._finding_number = 0
        self._reported_at: dict[tuple[str | None, str], float] = {}  # by GPU and kind
        self._last_actions: dict[str | None, tuple[float, FaultAction]] = {}  # by GPU
        self._recent_findings: deque[tuple[float, Finding]] = deque(maxlen=8)
        self.is_checking = False

    def handle_event(self, event: events.Event, generation: int, now: float) -> None:
        match event:
            case events.FaultDetected(finding):
                self._report_finding(finding, generation, now)
            case events.ActiveFindings(findings):
                self.active_findings = findings[:_MAX_REPORTED_FINDINGS]
            case events.HealthPolicyChanged(policy):
                self._policy = policy
            case events.HealthChecked():
                self.is_checking = False
            case events.SelfTestFinished(number) if (
                self._is_testing and number == self._self_test_number
            ):
                self.has_passed_self_test, self._is_testing = True, False

    def invalidate_self_test(self) -> None:
        self.has_passed_self_test = self._is_testing = False

    def start_self_test(self) -> list[Action]:
        if self.has_passed_self_test or self._is_testing:
            return []
        self._is_testing, self._self_test_number = True, self._self_test_number + 1
        self._last_actions.clear()
        return [RunSelfTest(self._self_test_number)]

    def start_health_check(self) -> list[Action]:
        """A worker may fail before the detectors have seen why."""
        self.is_checking = True
        return [CheckHealth()]

    def annotate_failure(self, failure: WorkerFailure, now: float) -> WorkerFailure:
        """Adds what the failure's own words and the node's last findings say of whose it is."""
        lines = f"{failure.summary}\n{failure.detail}".splitlines()[-200:]
        cause = log_patterns.find_cause_in_log(enumerate(lines))
        blame: FaultDomain | None = (
            cause[0].fault_domain
            if cause and cause[0].fault_domain is not FaultDomain.NONE
            else None
        )
        if blame is None and failure.is_exception:  # of a class that the script has named itself
            blame = FaultDomain.USER
        found = [
            f
            for at, f in self._recent_findings
            if now - at < _RECENT_S and f.fault_domain is not FaultDomain.NONE
        ]
        # The kernel may have killed anybody's process.
        was_killed = "SIGKILL" in failure.summary or (
            cause and cause[0].cause == "dataloader_killed"
        )
        found = [finding for finding in found if was_killed or not finding.kind.endswith("_oom")]
        blame = next((f.fault_domain for f in found if f.kind.endswith("_oom")), blame)
        detail = "\n".join([failure.detail, *(f"just before: {f.text}" for f in found)]).strip()
        return replace(failure, detail=detail, fault_domain=blame)

    def _report_finding(self, finding: Finding, generation: int, now: float) -> None:
        remedy, key = self._policy.action_for(finding), (finding.gpu, finding.kind)
        acted_at, worst = self._last_actions.get(finding.gpu, (-math.inf, FaultAction.IGNORE))
        if not finding.is_other_device:
            self._recent_findings.append((now, finding))
        if remedy > (worst if now < acted_at + _BURST_S else FaultAction.IGNORE):
            self._last_actions[finding.gpu] = (now, remedy)
        elif now < self._reported_at.get(key, -math.inf) + _REPORT_INTERVAL_S:
            return
        else:
            remedy = FaultAction.IGNORE
        if len(self._reported_at) >= _MAX_REPORT_TIMES:
            self._reported_at.clear()
        self._reported_at[key] = now
        self._finding_number += 1
        alarms = [
            *self.reported_findings,
            ReportedFinding(self._finding_number, generation, finding, remedy),
        ]
        if len(alarms) > _MAX_REPORTED_FINDINGS:
            alarms.remove(
                min(alarms[: _MAX_REPORTED_FINDINGS // 2], key=lambda alarm: alarm.action)
            )
        self.reported_findings = tuple(alarms)
