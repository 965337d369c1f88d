"""The job's value in a rendezvous store."""

import asyncio
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from elasticd.agent.cluster import network
from elasticd.agent.cluster.codec import Malformed, Seal
from elasticd.agent.cluster.peers import Peers
from elasticd.agent.cluster.stored_value import StoredValue
from elasticd.agent.core.messages import Notice
from elasticd.agent.core.record import Entry, Peer, closed, found
from elasticd.agent.core.settings import ANY_COMMAND, Settings
from elasticd.agent.spec import ClusterSpec

ME = Peer("a", "gpu1:80", "abc")
INCIDENT = Entry(1, 0.0, "incident", 1, {"evidence": "bad token hunter2"})
RECORD = replace(found(ME, Settings(command_digests=ANY_COMMAND), None), entries=(INCIDENT,))


def values(secret, job="job", remembered=None):
    return StoredValue(ClusterSpec(job, "a", Settings(), secret=secret), remembered)


def notice(record):
    return Notice(record.leader, record, committed=True, led=True)


def test_only_a_holder_of_the_secret_can_read_the_value():
    value = values(b"right").pack(notice(RECORD))
    assert b"hunter2" not in value
    assert asyncio.run(values(b"right").open(value)) == notice(RECORD)
    for other, fix in ((values(b"wrong"), "scp gpu1:"), (values(b""), "drop --insecure")):
        with pytest.raises(Malformed, match=fix):
            asyncio.run(other.open(value))


@pytest.mark.parametrize("secret", [b"other", b""])
def test_a_job_that_has_ended_frees_its_id_for_another_secret(secret):
    value = values(secret).pack(notice(closed(RECORD)))
    assert asyncio.run(values(b"right").open(value)) is None


@given(st.data())
def test_a_damaged_or_cut_value_is_rejected(data):
    value = bytearray(values(b"right").pack(notice(RECORD)))
    at = data.draw(st.integers(0, len(value) - 1))
    value[at] ^= data.draw(st.integers(1, 255))
    for damaged in (value, value[:at]):
        with pytest.raises(Malformed):
            asyncio.run(values(b"right").open(bytes(damaged)))


def test_a_job_of_the_first_release_is_not_taken_over_while_its_agent_runs():
    async def upgrade():
        listener, seal = network.listen("127.0.0.1", 0), Seal("job", b"")
        leader = Peer("a", network.join(*listener.getsockname()), "abc")
        record = found(leader, Settings(), None)
        old_agent = Peers(leader.address, seal, 60, lambda _: None, lambda _: None)
        await old_agent.serve(listener)
        upgraded, value = values(b"new", remembered=record), seal.pack(notice(record))
        with pytest.raises(Malformed, match="runs without a secret"):
            await upgraded.open(value)
        await old_agent.close()
        assert await upgraded.open(value) == notice(record)
        assert await values(b"new").open(value) is None
        await upgraded.open(upgraded.pack(notice(record)))
        assert await upgraded.open(value) is None

    asyncio.run(upgrade())
