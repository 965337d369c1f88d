"""Connections between agents, and the count of what they drop."""

import asyncio
import contextlib
import errno
import os
import socket
from unittest import mock

import pytest

from elasticd.agent import net
from elasticd.agent.core.messages import Heartbeat, JoinRejected, NodeReport
from elasticd.agent.core.model.cluster_state import Peer
from elasticd.agent.core.model.settings import JobSettings
from elasticd.agent.transport import codec
from elasticd.agent.transport.connection import PeerConnection
from elasticd.agent.transport.peers import PeerTransport
from elasticd.agent.transport.stats import DropReason
from tests.harness import PATIENCE_S

ME = Peer("a", "a:1", "a")


class Agent:
    def __init__(self, host="127.0.0.1", secret=b"right"):
        self.listener = net.listen(host, 0)
        self.address = net.join_address(host, self.listener.getsockname()[1])
        self.received, self.refused = asyncio.Queue(), []
        self.signer = codec.MessageSigner("job", secret)
        self.transport = PeerTransport(
            self.address, self.signer, 60, self.received.put_nowait, self.refused.append
        )

    async def __aenter__(self):
        self.transport.serve(self.listener)
        return self

    async def __aexit__(self, *_):
        await self.transport.close()

    def say(self, address, text):
        self.transport.send(address, JoinRejected(ME, "", text))

    async def drops(self, direction, reason):
        await until(lambda: self.transport.stats.dropped[direction, reason])
        return self.transport.stats.dropped[direction, reason]


async def until(condition):
    while not condition():
        await asyncio.sleep(0.002)


def run(test):
    asyncio.run(asyncio.wait_for(test, PATIENCE_S))


@pytest.mark.parametrize("host", ["localhost", "127.0.0.1", "::1"])
def test_only_a_holder_of_the_secret_is_received_and_only_up_to_the_limit(host, monkeypatch):
    async def talk():
        async with Agent(host) as server, Agent(secret=b"wrong") as stranger, Agent() as friend:
            stranger.say(server.address, "stranger")
            assert await server.drops("received", DropReason.WRONG_SIGNATURE) == 1
            assert await stranger.drops("sent", DropReason.UNREACHABLE) == 1
            friend.say(server.address, os.urandom(1 << 20).hex())
            texts = [*map(str, range(20)), os.urandom(1 << 18).hex()]
            for text in texts:
                friend.say(server.address, text)
            assert [(await server.received.get()).reason for _ in texts] == texts
            assert await friend.drops("sent", DropReason.TOO_LARGE) == 1
            assert friend.transport.stats.sent_bytes > 1 << 18
            assert server.received.empty()

    monkeypatch.setattr(codec, "MAX_MESSAGE_BYTES", 1 << 20)
    run(talk())


def test_a_lack_of_descriptors_is_logged_once_and_only_delays_a_connection(caplog):
    async def talk():
        async with Agent() as server, Agent() as friend:
            await asyncio.sleep(0)  # both now wait for a connection
            error = OSError(errno.EMFILE, "Too many open files")
            with mock.patch.object(socket.socket, "accept", side_effect=error):
                friend.say(server.address, "hello")
                dropped = server.transport.stats.dropped
                await until(lambda: dropped["received", DropReason.NO_DESCRIPTOR] >= 2)
            assert (await server.received.get()).reason == "hello"

    run(talk())
    (record,) = caplog.records
    assert "too many open files" in record.getMessage()


def test_a_new_connection_starts_from_a_whole_value_and_an_exit_is_noticed():
    async def talk():
        heartbeat = Heartbeat(ME, JobSettings(), None, False, 7, NodeReport())
        async with Agent() as follower, Agent() as leader:
            for _ in range(2):
                follower.transport.send(leader.address, heartbeat)
                assert await leader.received.get() == heartbeat
                link = follower.transport._links[leader.address]
                leader.transport._links[follower.address].close()
                await until(lambda link=link: not link.is_open)
            await until(lambda: follower.address in leader.transport._links)
            leader.say(follower.address, "the last message")
            await leader.transport.close()
            assert (await follower.received.get()).reason == "the last message"
            await until(lambda: follower.refused == [leader.address])

    run(talk())


def test_messages_for_a_peer_that_does_not_read_are_dropped_with_one_log_line(caplog):
    async def talk():
        async with Agent() as agent:
            reader, writer = await net.connect(*net.split_address(agent.address), PATIENCE_S)
            with contextlib.closing(writer):
                await PeerConnection(reader, writer, agent.signer).handshake("frozen:1")
                await until(lambda: agent.transport._links)
                message = JoinRejected(ME, "", os.urandom(1 << 18).hex())
                while agent.transport.stats.dropped["sent", DropReason.BACKED_UP] < 3:
                    agent.transport.send("frozen:1", message)
                    await asyncio.sleep(0)

    run(talk())
    assert caplog.text.count("does not read its messages") == 1


def test_an_agent_of_another_release_gets_a_clear_message(caplog):
    async def talk():
        async with Agent() as agent:
            with socket.create_connection(net.split_address(agent.address)) as sock:
                sock.sendall(b"elasticd-peer-1\n" + bytes(16))
                await agent.drops("received", DropReason.OTHER_RELEASE)

    run(talk())
    assert "Install the same release on all nodes" in caplog.text
