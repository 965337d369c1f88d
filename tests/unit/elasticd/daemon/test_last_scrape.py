import asyncio

import pytest

from elasticd.daemon import last_scrape


@pytest.fixture
def waits(monkeypatch):
    """Returns how long an agent that ends at 100 s waits, given each scrape's time and address."""

    def waits(scrapes):
        now = 0
        tracker = last_scrape.ScrapeTracker(lambda: now)
        future = [scrape for scrape in scrapes if scrape[0] > 100]

        async def wait_for_event(_, seconds):
            nonlocal now
            now += seconds
            if future and future[0][0] <= now:
                now, address = future.pop(0)
                tracker.record(address)

        monkeypatch.setattr(last_scrape, "wait_for_event", wait_for_event)
        for at, address in scrapes[: len(scrapes) - len(future)]:
            now = at
            tracker.record(address)
        now = 100
        asyncio.run(tracker.wait())
        return now - 100

    return waits


def test_nothing_is_awaited_without_a_scraper_or_from_one_that_has_stopped(waits):
    assert waits([]) == waits([(10, "a"), (25, "a")]) == 0


def test_the_wait_ends_with_the_next_scrape_of_each_server(waits):
    assert waits([(72, "b"), (80, "a"), (95, "a"), (110, "a"), (125, "a"), (132, "b")]) == 32


def test_an_overdue_scrape_is_given_up(waits):
    assert waits([(80, "a"), (95, "a")]) == 15


def test_two_servers_at_one_address_do_not_shorten_the_interval(waits):
    assert waits([(68, "a"), (69, "a"), (98, "a"), (99, "a"), (128, "a")]) == 28


def test_the_wait_is_bounded(waits):
    assert waits([(-200, "a"), (99, "a")]) == 75
