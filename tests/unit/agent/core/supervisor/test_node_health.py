"""The fault domain of a crash, from its signal, its output and the node's recent findings."""

import signal

import pytest

from elasticd.agent.core import events
from elasticd.agent.core.model.faults import FaultDomain, Finding, HealthPolicy
from tests.story import Story


@pytest.mark.parametrize(
    ("code", "error_output", "blame", "shows_finding"),
    [
        (-signal.SIGKILL, "", "node", True),
        (1, "RuntimeError: DataLoader worker (pid 7) is killed by signal: Killed", "node", True),
        (1, "", None, False),
        (1, "    os.kill(pid, signal.SIGKILL)\nProcessLookupError: No such process", "user", False),
        (-signal.SIGSEGV, "", "user", False),
        (-signal.SIGSEGV, "DataLoader worker (pid 7) is killed by signal: Killed", "user", False),
        (-signal.SIGSEGV, "CUDA error: uncorrectable ECC error encountered", "gpu", False),
    ],
)
def test_an_out_of_memory_kill_explains_only_a_killed_process(
    code, error_output, blame, shows_finding
):
    story = Story(workers=1, max_restarts=1, health=HealthPolicy())
    story.launch(step=1)
    story.tell(events.FaultDetected(Finding("host_oom", FaultDomain.NODE, "the OOM killer ran")))
    story.exits(0, code, error_output)
    (incident,) = story.logged("incident")
    assert incident["blame"] == blame
    assert ("the OOM killer ran" in incident["evidence"]) == shows_finding


def test_an_out_of_memory_kill_explains_an_exception_about_a_killed_child():
    story = Story(workers=1, max_restarts=1, health=HealthPolicy())
    story.launch(step=1)
    story.tell(events.FaultDetected(Finding("host_oom", FaultDomain.NODE, "the OOM killer ran")))
    story.raises(0, "CalledProcessError: Command 'ffmpeg' died with <Signals.SIGKILL: 9>.")
    story.exits(0, 1)
    assert story.logged("incident")[0]["blame"] == "node"


@pytest.mark.parametrize(("is_signal", "counted"), [(True, 1), (False, 0)])
def test_only_a_real_sigsegv_counts_against_the_node(is_signal, counted):
    story = Story(workers=1, max_restarts=1, health=HealthPolicy())
    story.launch(step=1)
    if is_signal:
        story.fails(code=-signal.SIGSEGV)
    else:
        story.fails(location="test_SIGSEGV.py:1")
    assert len(story.node.cluster_state.members[0].failure_times) == counted
