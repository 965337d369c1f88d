import asyncio
import json
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from elasticd.agent.cluster import codec, network
from elasticd.agent.cluster.peers import Peers
from elasticd.agent.core.messages import Notice, Refusal
from elasticd.agent.core.record import Member, Peer, found
from elasticd.agent.core.settings import Settings

ME = Peer("nöde \udcff", "[::1]:80", "abc")
RECORD = replace(found(ME, Settings(), None), members=(Member(ME, 0, True),))
NOTICE = Notice(ME, RECORD, committed=True, led=True)
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=5,
)


def test_a_value_opens_only_for_its_job_and_secret():
    value = codec.Seal("job", b"secret").pack(NOTICE)
    assert codec.Seal("job", b"secret").unpack(value) == NOTICE
    for seal in (codec.Seal("other", b"secret"), codec.Seal("job", b"")):
        with pytest.raises(codec.Malformed):
            seal.unpack(value)


@given(st.data())
def test_a_damaged_value_is_rejected(data):
    value = bytearray(codec.Seal("job", b"").pack(NOTICE))
    value[data.draw(st.integers(0, len(value) - 1))] ^= data.draw(st.integers(1, 255))
    with pytest.raises(codec.Malformed):
        codec.Seal("job", b"").unpack(bytes(value))


@given(st.data(), JSON)
def test_any_field_may_hold_anything(data, junk):
    holder = message = json.loads(codec.encode(NOTICE))
    while True:
        key = data.draw(
            st.sampled_from(list(holder if type(holder) is dict else range(len(holder))))
        )
        if not (
            isinstance(holder[key], dict | list) and holder[key] and data.draw(st.integers(0, 3))
        ):
            break
        holder = holder[key]
    holder[key] = junk
    try:
        decoded = codec.decode(json.dumps(message).encode())
    except codec.Malformed:
        return
    assert codec.decode(codec.encode(decoded)) == decoded


def test_two_nodes_in_one_seat_are_rejected():
    job = replace(RECORD.job, live=True, size=2, master="a:1")
    twice = replace(RECORD, job=job, members=RECORD.members * 2)
    with pytest.raises(codec.Malformed):
        codec.decode(codec.encode(replace(NOTICE, record=twice)))


@pytest.mark.parametrize("host", ["localhost", "127.0.0.1", "::1"])
def test_only_a_holder_of_the_secret_is_heard_and_only_up_to_the_limit(host):
    async def talk():
        heard, listener = asyncio.Queue(), network.listen(host, 0)
        address = network.join(host, listener.getsockname()[1])
        server, stranger, wordy, friend = (
            Peers(f"x:{n}", codec.Seal("job", secret), 60, heard.put_nowait, lambda _: None)
            for n, secret in enumerate([b"right", b"wrong", b"right", b"right"])
        )
        await server.serve(listener)
        stranger.send(address, Refusal(ME, "", "stranger"))
        wordy.send(address, Refusal(ME, "", "x" * codec.MAX_BYTES))
        for number in range(20):
            friend.send(address, Refusal(ME, "", str(number)))
            assert (await asyncio.wait_for(heard.get(), 60)).reason == str(number)
        await asyncio.gather(*(peers.close() for peers in (server, stranger, wordy, friend)))
        assert heard.empty()

    asyncio.run(talk())
