"""This node's health: which findings to report to the leader, and whether the node may join."""

import math
import signal
from collections import deque

from elasticd.agent.core import events
from elasticd.agent.core.actions import Action, CheckHealth, RunSelfTest
from elasticd.agent.core.diagnosis import log_patterns
from elasticd.agent.core.messages import WorkerFailure
from elasticd.agent.core.model import replace
from elasticd.agent.core.model.faults import (
    OUT_OF_MEMORY_KINDS,
    FaultAction,
    FaultDomain,
    Finding,
    HealthPolicy,
    ReportedFinding,
)

# One fault raises several Xids within this time, and both NVML and the kernel log report each.
_BURST_S = 3.0
# A finding that needs no action is reported at most once in this time, per GPU and kind.
_REPORT_INTERVAL_S = 600.0
# A finding is evidence for a worker's failure that follows within this time.
_EVIDENCE_WINDOW_S = 10.0
_MAX_REPORTED_FINDINGS = 16
_MAX_REPORT_TIMES = 1024
_MAX_FAILURE_LINES = 200


class NodeHealth:
    def __init__(self, policy: HealthPolicy) -> None:
        self._policy = policy
        self.reported_findings: tuple[ReportedFinding, ...] = ()
        self.active_findings: tuple[Finding, ...] = ()
        self.has_passed_self_test = False
        self.is_checking = False  # a health check after a worker's failure is running
        self._self_test_number = 0  # tells the newest test's result from an outdated one
        self._is_testing = False
        self._finding_number = 0
        self._reported_at: dict[tuple[str | None, str], float] = {}  # by GPU and kind
        self._last_actions: dict[str | None, tuple[float, FaultAction]] = {}  # by GPU
        self._recent_findings: deque[tuple[float, Finding]] = deque(maxlen=8)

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
            case events.SelfTestFinished(number):
                if self._is_testing and number == self._self_test_number:
                    self.has_passed_self_test = True
                    self._is_testing = False

    def invalidate_self_test(self) -> None:
        self.has_passed_self_test = False
        self._is_testing = False

    def start_self_test(self) -> list[Action]:
        """Requests a self-test, unless one is running or its result is still valid."""
        if self.has_passed_self_test or self._is_testing:
            return []
        self._is_testing = True
        self._self_test_number += 1
        self._last_actions.clear()
        return [RunSelfTest(self._self_test_number)]

    def start_health_check(self) -> list[Action]:
        """Polls the detectors now, since a worker can fail before they have seen the cause."""
        self.is_checking = True
        return [CheckHealth()]

    def annotate_failure(self, failure: WorkerFailure, now: float) -> WorkerFailure:
        """Returns the failure with its fault domain, and with recent findings in its detail."""
        # After a signal, the summary is elasticd's own text and not the worker's output.
        output = failure.detail if failure.signal else f"{failure.summary}\n{failure.detail}"
        lines = output.splitlines()[-_MAX_FAILURE_LINES:]
        found = log_patterns.find_cause_in_log(enumerate(lines))
        cause = found[0] if found else None
        fault_domain = _classify_failure(failure, cause)
        has_killed_child = log_patterns.is_about_killed_process(failure.summary, cause)
        is_segfault = failure.signal == signal.SIGSEGV
        was_killed = failure.signal == signal.SIGKILL or (has_killed_child and not is_segfault)
        findings = [
            finding
            for at, finding in self._recent_findings
            if now - at < _EVIDENCE_WINDOW_S and finding.fault_domain is not FaultDomain.NONE
        ]
        out_of_memory = [finding for finding in findings if finding.kind in OUT_OF_MEMORY_KINDS]
        if not was_killed:
            # The kernel's OOM killer killed some other process, so that explains nothing.
            findings = [finding for finding in findings if finding not in out_of_memory]
        elif out_of_memory:
            fault_domain = out_of_memory[0].fault_domain
        evidence = [f"just before: {finding.text}" for finding in findings]
        detail = "\n".join([failure.detail, *evidence]).strip()
        return replace(failure, detail=detail, fault_domain=fault_domain)

    def _report_finding(self, finding: Finding, generation: int, now: float) -> None:
        if not finding.is_other_device:
            self._recent_findings.append((now, finding))
        action = self._policy.action_for(finding)
        key = (finding.gpu, finding.kind)
        if action > self._action_of_current_burst(finding.gpu, now):
            self._last_actions[finding.gpu] = (now, action)
        elif now < self._reported_at.get(key, -math.inf) + _REPORT_INTERVAL_S:
            return
        else:
            action = FaultAction.IGNORE
        if len(self._reported_at) >= _MAX_REPORT_TIMES:
            self._reported_at.clear()
        self._reported_at[key] = now
        self._finding_number += 1
        newest = ReportedFinding(self._finding_number, generation, finding, action)
        reported = [*self.reported_findings, newest]
        if len(reported) > _MAX_REPORTED_FINDINGS:
            older_half = reported[: _MAX_REPORTED_FINDINGS // 2]
            reported.remove(min(older_half, key=lambda older: older.action))
        self.reported_findings = tuple(reported)

    def _action_of_current_burst(self, gpu: str | None, now: float) -> FaultAction:
        acted_at, action = self._last_actions.get(gpu, (-math.inf, FaultAction.IGNORE))
        return action if now < acted_at + _BURST_S else FaultAction.IGNORE


def _classify_failure(
    failure: WorkerFailure, cause: log_patterns.LogMatch | None
) -> FaultDomain | None:
    """Returns the fault domain that the worker's signal and the cause in its output point to."""
    logged_domain = cause.fault_domain if cause else FaultDomain.NONE
    is_broken_hardware = logged_domain in (FaultDomain.GPU, FaultDomain.NODE)
    if failure.signal == signal.SIGSEGV and not is_broken_hardware:
        return FaultDomain.USER
    if logged_domain is not FaultDomain.NONE:
        return logged_domain
    # The log patterns cannot know the name of an exception class that the script defines.
    return FaultDomain.USER if failure.is_exception else None
