"""Which deadline a stop gets, and how it limits the agent's last waits."""

import asyncio
import signal

import pytest

from elasticd.agent.aio import unix_time
from elasticd.agent.exit_timer import ExitTimer
from elasticd.daemon import stop_signals
from elasticd.launchers.base import Launcher


class Platform(Launcher):
    def __init__(self, answers, delay_s):
        self.answers, self.delay_s = list(answers), delay_s

    async def time_left_s(self, signal_number):
        await asyncio.sleep(self.delay_s)
        answer = self.answers.pop(0)
        if isinstance(answer, Exception):
            raise answer
        return answer


@pytest.mark.parametrize(
    ("answers", "delay_s", "grace_period_s", "expected"),
    [
        ([300], 0, 100, [300]),
        ([None], 0, 100, [100]),
        ([None], 0, None, []),
        ([OSError("no answer")], 0, 100, [100]),
        ([300], 0.1, 100, [100, 300]),
        ([300, 200, 400], 0, None, [300, 200, 200]),
    ],
)
def test_the_platform_comes_before_the_option_and_the_earliest_signal_counts(
    monkeypatch, answers, delay_s, grace_period_s, expected
):
    monkeypatch.setattr(stop_signals, "_ANSWER_WAIT_S", 0.05 if delay_s else 60)
    deadlines = []

    async def main():
        tracker = stop_signals.DeadlineTracker(Platform(answers, delay_s), deadlines.append)
        for _ in answers:
            tracker.on_signal(signal.SIGTERM, grace_period_s)
            await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()})

    asyncio.run(main())
    assert [round(deadline.exit_by - unix_time(), -2) for deadline in deadlines] == expected


def test_a_deadline_cancels_work_that_began_before_it_was_known():
    async def main():
        timer, stuck = ExitTimer(), asyncio.Future()
        asyncio.get_running_loop().call_later(0.01, timer.set_deadline, unix_time())
        assert await timer.run(stuck) is None
        assert stuck.cancelled()
        assert await timer.run(asyncio.sleep(0, "done")) == "done"

    asyncio.run(main())
