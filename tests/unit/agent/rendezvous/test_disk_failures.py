"""What an agent does when its disk is slow or fails."""

import asyncio
import errno

import pytest

from elasticd.agent.core.messages import VoteRequest, VoteResponse
from elasticd.agent.core.model import replace
from elasticd.agent.core.model.cluster_state import (
    ClusterMember,
    Peer,
    PersistentState,
    VoterSet,
    create_run,
)
from elasticd.agent.core.model.settings import JobSettings
from elasticd.agent.rendezvous.client import RendezvousClient, create_identity
from elasticd.agent.spec import RendezvousSpec
from elasticd.state import job_file, writer
from elasticd.state.directory import StateDir
from tests.harness import PATIENCE_S, free_port

SETTINGS = JobSettings((2, 3), node_timeout=0.5, rdzv_backend="c10d")


async def elect(write):
    """Runs two of three members until one leads. Returns whether each vote was on disk in time."""
    endpoints = (("127.0.0.1", free_port()),)
    specs = [RendezvousSpec("job", name, SETTINGS, endpoints=endpoints) for name in "ab"]
    identities = [create_identity(spec) for spec in specs]
    gone = Peer("gone", f"127.0.0.1:{free_port()}", "gone")
    members = tuple(
        ClusterMember(peer) for peer in (gone, *(identity.me for identity in identities))
    )
    voters = VoterSet(("gone", "a", "b"), "gone")
    cluster = replace(create_run(gone, SETTINGS, None), members=members, voters=voters)
    clients, on_disk, votes = [], {"a": 0, "b": 0}, []
    for spec, identity in zip(specs, identities, strict=True):

        async def persist(persistent_state, name=spec.node_name):
            await write()
            on_disk[name] = max(on_disk[name], persistent_state.current_term)

        client = RendezvousClient(
            spec, identity, PersistentState(cluster, True, 1), lambda _: None, persist
        )

        def send(address, message, really_send=client.transport.send):
            is_vote = isinstance(message, VoteRequest) or getattr(message, "granted", False)
            if isinstance(message, VoteResponse | VoteRequest) and is_vote and message.is_binding:
                votes.append(message.term <= on_disk[message.sender.name])
            really_send(address, message)

        client.transport.send = send
        clients.append(client)
    tasks = [asyncio.create_task(client.run()) for client in clients]
    try:
        while all(client.cluster_state.leader == gone for client in clients):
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
        disk = writer.StateWriter(home)
        home.journal.mkdir()
        disk.append_entry({"time": 1, "type": "notice", "generation": 1})
        await disk.write_job(job_file.JobFile(peer_port=7))
        assert job_file.load_job(home).peer_port == 7
        home.job.unlink()
        home.job.mkdir()
        with pytest.raises(IsADirectoryError):
            await disk.write_job(job_file.JobFile(peer_port=8))

    asyncio.run(write())
