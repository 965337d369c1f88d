"""The job's value in a rendezvous store."""

import asyncio

import pytest
from hypothesis import given
from hypothesis import strategies as st

from elasticd.agent import net
from elasticd.agent.core.messages import StateAnnouncement
from elasticd.agent.core.model import replace
from elasticd.agent.core.model.cluster_state import JobEvent, Peer, abandon_run, create_run
from elasticd.agent.core.model.settings import ANY_COMMAND, JobSettings
from elasticd.agent.rendezvous.value_codec import BackendValueCodec
from elasticd.agent.spec import RendezvousSpec
from elasticd.agent.transport.codec import MalformedError, MessageSigner
from elasticd.agent.transport.peers import PeerTransport

ME = Peer("a", "gpu1:80", "abc")
INCIDENT = JobEvent(1, 0.0, "incident", 1, {"evidence": "bad token hunter2"})
RECORD = replace(create_run(ME, JobSettings(command_digests=ANY_COMMAND), None), events=(INCIDENT,))


def values(secret, job="job", remembered=None):
    return BackendValueCodec(RendezvousSpec(job, "a", JobSettings(), secret=secret), remembered)


def notice(record):
    return StateAnnouncement(record.leader, record, committed=True, has_leader=True)


def test_only_a_holder_of_the_secret_can_read_the_value():
    value = values(b"right").encode(notice(RECORD))
    assert b"hunter2" not in value
    assert asyncio.run(values(b"right").decode(value)) == notice(RECORD)
    for other, fix in ((values(b"wrong"), "scp gpu1:"), (values(b""), "drop --insecure")):
        with pytest.raises(MalformedError, match=fix):
            asyncio.run(other.decode(value))


@pytest.mark.parametrize("secret", [b"other", b""])
def test_a_job_that_has_ended_frees_its_id_for_another_secret(secret):
    value = values(secret).encode(notice(abandon_run(RECORD)))
    assert asyncio.run(values(b"right").decode(value)) is None


@given(st.data())
def test_a_damaged_or_cut_value_is_rejected(data):
    value = bytearray(values(b"right").encode(notice(RECORD)))
    at = data.draw(st.integers(0, len(value) - 1))
    value[at] ^= data.draw(st.integers(1, 255))
    for damaged in (value, value[:at]):
        with pytest.raises(MalformedError):
            asyncio.run(values(b"right").decode(bytes(damaged)))


def test_a_job_of_the_first_release_is_not_taken_over_while_its_agent_runs():
    async def upgrade():
        listener, seal = net.listen("127.0.0.1", 0), MessageSigner("job", b"")
        leader = Peer("a", net.join_address(*listener.getsockname()), "abc")
        record = create_run(leader, JobSettings(), None)
        old_agent = PeerTransport(leader.address, seal, 60, lambda _: None, lambda _: None)
        await old_agent.serve(listener)
        upgraded, value = values(b"new", remembered=record), seal.encode_signed(notice(record))
        with pytest.raises(MalformedError, match="runs without a secret"):
            await upgraded.decode(value)
        await old_agent.close()
        assert await upgraded.decode(value) == notice(record)
        assert await values(b"new").decode(value) is None
        await upgraded.decode(upgraded.encode(notice(record)))
        assert await upgraded.decode(value) is None

    asyncio.run(upgrade())
