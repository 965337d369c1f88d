"""Matching replies to requests."""

import asyncio

from elasticd.agent.aio import PendingRequests


async def start_requests(pending, count):
    ids = []
    tasks = [asyncio.create_task(pending.request(ids.append, 60)) for _ in range(count)]
    await asyncio.sleep(0)
    return ids, tasks


def test_each_request_gets_its_own_first_reply():
    async def run():
        pending = PendingRequests()
        (first, second), tasks = await start_requests(pending, 2)
        for request_id, reply in [(0, "unasked"), (second, "b"), (second, "again"), (first, "a")]:
            pending.resolve(request_id, reply)
        return await asyncio.gather(*tasks)

    assert asyncio.run(run()) == ["a", "b"]


def test_a_late_reply_is_not_taken_for_that_of_the_next_request():
    async def run():
        pending = PendingRequests()
        expired = []
        assert await pending.request(expired.append, 0) is None
        _, tasks = await start_requests(pending, 2)
        pending.resolve(expired[0], "late")
        pending.abandon_all()
        return await asyncio.gather(*tasks)

    assert asyncio.run(run()) == [None, None]
