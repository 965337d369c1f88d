"""Follows docs/tutorial.md, with the scripts that the page shows."""

import os
import re
import signal

from tests.harness import ROOT

PLAIN_SCRIPT, NEW_LOOP = re.findall(
    r"```python\n(.*?)```", (ROOT / "docs" / "tutorial.md").read_text(), re.DOTALL
)


def printed_steps(agent):
    """Returns (step, pid) for each line that rank 0 has printed."""
    lines = re.findall(r"step (\d+): loss \S+, pid (\d+)\n", agent.stdout)
    return [(int(step), int(pid)) for step, pid in lines]


def kill_rank_0(agent):
    _, pid = agent.until(lambda: printed_steps(agent))[-1]
    os.kill(pid, signal.SIGKILL)
    return pid


def test_the_plain_script_is_not_restarted(launcher):
    agent = launcher.start(launcher.script(PLAIN_SCRIPT, prelude=""), workers=2)
    kill_rank_0(agent)
    agent.wait(1)
    assert [incident["ranks"] for incident in agent.events("incident")] == [[0]]
    assert len(agent.events("generation")) == 1


def test_with_a_checkpointer_it_survives_a_kill_and_resumes_on_more_workers(launcher):
    set_up = PLAIN_SCRIPT[: PLAIN_SCRIPT.index("for step in")]
    script = launcher.script(set_up + NEW_LOOP, prelude="")
    agent = launcher.start(script, workers=2)
    saved = agent.status(lambda status: (status["checkpoint"]["memory_step"] or 0) >= 3)
    killed = kill_rank_0(agent)
    resumed = agent.until(lambda: [step for step, pid in printed_steps(agent) if pid != killed])
    assert resumed[0] > saved["checkpoint"]["memory_step"]
    assert "rank 0" in agent.ctl("why")

    agent.ctl("stop")
    last_step, _ = printed_steps(agent.wait(75))[-1]
    larger = launcher.start(script, workers=3)
    first_step, _ = larger.until(lambda: printed_steps(larger))[0]
    assert first_step == last_step + 1
