"""torchelastic's file timer, through torch's own client."""

import os

SCRIPT = """
from torch.distributed.elastic import timer
note(pipe=os.environ["TORCHELASTIC_TIMER_FILE"])
timer.configure(timer.FileTimerClient(os.environ["TORCHELASTIC_TIMER_FILE"]))
with timer.expires(after=600, scope="quick"):
    pass
if ATTEMPT == 0:
    with timer.expires(after=0.1, scope="stuck"):
        signal.pause()
"""


def test_an_expired_timer_ends_the_worker_and_the_job_restarts(launcher):
    env = {"TORCHELASTIC_ENABLE_FILE_TIMER": "1"}
    agent = launcher.start("--max-restarts", 1, launcher.script(SCRIPT), env=env).wait()
    (incident,) = agent.events("incident")
    assert "the timer 'stuck' has expired" in incident["evidence"]
    first, second = (note["pipe"] for note in launcher.notes())
    assert first == second
    assert not os.path.exists(os.path.dirname(first))
