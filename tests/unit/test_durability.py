"""What an agent does when its disk is slow or fails."""

import asyncio
import errno
from dataclasses import replace
from types import SimpleNamespace

import pytest

from elasticd import storage
from elasticd.agent import hook
from elasticd.agent.cluster.client import Client, identify
from elasticd.agent.core.actions import Memory, Note
from elasticd.agent.core.messages import Canvass, Vote
from elasticd.agent.core.record import Electorate, Member, Peer, found
from elasticd.agent.core.settings import Settings
from elasticd.agent.spec import ClusterSpec
from elasticd.state_dir import StateDir
from tests.harness import PATIENCE_S, free_port

SETTINGS = Settings((2, 3), node_timeout=0.5, rdzv_backend="c10d")


async def elect(write):
    """Runs two of three members, whose leader is gone. Returns when one of them leads."""
    endpoints = (("127.0.0.1", free_port()),)
    specs = [ClusterSpec("job", name, SETTINGS, endpoints) for name in "ab"]
    identities = [identify(spec) for spec in specs]
    gone = Peer("gone", f"127.0.0.1:{free_port()}", "gone")
    members = tuple(Member(peer) for peer in (gone, *(identity.me for identity in identities)))
    voters = Electorate(("gone", "a", "b"), "gone")
    record = replace(found(gone, SETTINGS, None), members=members, voters=voters)
    clients, on_disk, votes = [], {"a": 0, "b": 0}, []
    for spec, identity in zip(specs, identities, strict=True):

        async def remember(memory, name=spec.node_name):
            await write()
            on_disk[name] = max(on_disk[name], memory.promised)

        client = Client(spec, identity, Memory(record, True, 1), lambda _: None, remember)

        def send(address, message, really_send=client.peers.send):
            is_vote = isinstance(message, Canvass) or getattr(message, "granted", False)
            if isinstance(message, Vote | Canvass) and is_vote and message.binding:
                votes.append(message.epoch <= on_disk[message.sender.name])
            really_send(address, message)

        client.peers.send = send
        clients.append(client)
    tasks = [asyncio.create_task(client.run()) for client in clients]
    try:
        while all(client.node.record.leader == gone for client in clients):
            await asyncio.sleep(0.02)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    return votes


def test_a_vote_waits_for_a_slow_disk_and_the_election_still_ends():
    votes = asyncio.run(asyncio.wait_for(elect(lambda: asyncio.sleep(0.2)), PATIENCE_S))
    assert votes and all(votes)


def test_a_vote_whose_write_failed_is_not_sent():
    failures = iter(range(3))

    async def write():
        if next(failures, None) is not None:
            raise OSError(errno.ENOSPC, "No space left on device")

    votes = asyncio.run(asyncio.wait_for(elect(write), PATIENCE_S))
    assert votes and all(votes)


def test_the_job_is_saved_without_the_journal_and_a_failed_save_says_so(tmp_path):
    async def write():
        home = StateDir(tmp_path)
        disk = storage.Storage(home)
        home.journal.mkdir()
        disk.add({"time": 1, "type": "notice", "generation": 1})
        await disk.set_job(storage.JobFile(peer_port=7))
        assert storage.load_job(home).peer_port == 7
        home.job.unlink()
        home.job.mkdir()
        with pytest.raises(IsADirectoryError):
            await disk.set_job(storage.JobFile(peer_port=8))

    asyncio.run(write())


def test_the_hook_runs_for_each_of_many_incidents(tmp_path, monkeypatch):
    async def run_command(switchboard, command, env, routes, timeout_s):
        hooked.append(env["ELASTICD_NODE"])

    async def lose(nodes):
        logs = SimpleNamespace(root=tmp_path, helper_routes=lambda name: [])
        spec = SimpleNamespace(on_incident="true", env={})
        runner = hook.Hook(SimpleNamespace(spec=spec, logs=logs, switchboard=None), None, None)
        for node in nodes:
            runner.hear(Note(0, "incident", 1, {"cause": "node_lost", "node": node}), leads=True)
        await runner.finish()

    hooked, nodes = [], [f"n{number}" for number in range(100)]
    monkeypatch.setattr(hook, "run_command", run_command)
    asyncio.run(lose(nodes))
    assert hooked == nodes
