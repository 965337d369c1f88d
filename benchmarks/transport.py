"""Measures what the transport costs a leader: CPU time for a message, and bytes for a commit.

The followers are real transports in a second process. The leader's core is left out.
"""

import argparse
import asyncio
import multiprocessing
import random
import time

from elasticd.agent import net
from elasticd.agent.core.messages import StateAnnouncement
from elasticd.agent.core.model import replace
from elasticd.agent.core.model.goodput import TimeBreakdown
from elasticd.agent.core.model.settings import JobSettings
from elasticd.agent.core.model.telemetry import BusyShare, GpuState, Pace, Telemetry
from elasticd.agent.process import open_files
from elasticd.agent.rendezvous.value_codec import BackendValueCodec
from elasticd.agent.spec import RendezvousSpec
from elasticd.agent.transport.codec import MessageSigner
from elasticd.agent.transport.peers import PeerTransport
from tests.unit.agent.transport import test_message_codec as samples

SIGNER = MessageSigner("job", b"secret")
ROUNDS = 5


def make_telemetry(ranks: int) -> Telemetry:
    def numbers(count: int) -> list[float]:
        return [random.random() for _ in range(count)]

    gpu = GpuState(f"GPU-{0:036}", 1980, 0, *numbers(4))
    shares = [
        BusyShare(rank, 8, *numbers(3), ("0",), pace=Pace(*numbers(5)), gpu=gpu)
        for rank in range(ranks)
    ]
    breakdown = TimeBreakdown("training", random.random(), {"training": random.random()})
    return Telemetry(random.random(), 1, busy_shares=tuple(shares), time_breakdown=breakdown)


def run_followers(leader: str, size: int, ranks: int) -> None:
    """Answers each update with a heartbeat."""

    def follower(number: int) -> PeerTransport:
        def reply(_: object) -> None:
            transport.send(leader, replace(first, telemetry=make_telemetry(ranks)))

        first = samples.heartbeat(sender=samples.Peer("n", f"n:{number}", "n"))
        transport = PeerTransport(first.sender.address, SIGNER, 60, reply, lambda _: None)
        transport.send(leader, first)
        return transport

    async def run() -> None:
        followers = [follower(number) for number in range(size)]
        await asyncio.sleep(600, followers)

    asyncio.run(run())


async def measure_messages(size: int, ranks: int) -> None:
    listener, received, all_in = net.listen("127.0.0.1", 0), [], asyncio.Event()

    def receive(message: object) -> None:
        received.append(None)
        if len(received) % size == 0:
            all_in.set()

    address = net.join_address(*listener.getsockname())
    leader = PeerTransport(address, SIGNER, 60, receive, lambda _: None)
    leader.serve(listener)
    context = multiprocessing.get_context("spawn")
    followers = context.Process(target=run_followers, args=(address, size, ranks), daemon=True)
    followers.start()
    state, out_s, in_s = samples.make_state(1), [], []
    await all_in.wait()
    for _ in range(ROUNDS):
        all_in.clear()
        began, update = time.process_time(), samples.update(state, with_state=False)
        for number in range(size):
            leader.send(f"n:{number}", update)
        await asyncio.sleep(0)
        sent = time.process_time()
        await all_in.wait()
        out_s.append((sent - began) / size)
        in_s.append((time.process_time() - sent) / size)
    await leader.close()
    followers.kill()
    print(f"  update {min(out_s) * 1e6:.0f} us, heartbeat with {ranks} busy shares", end=" ")
    print(f"{min(in_s) * 1e6:.0f} us of the leader's CPU")


def measure_commits(size: int) -> None:
    joined = samples.make_state(size)
    running = samples.start_generation(joined)
    replaced = samples.replace_nodes(running, 64)
    commits = {
        "whole state": joined,
        "first generation": running,
        "64 nodes replaced": replaced,
        "no member changed": samples.commit(replaced, replaced.members, reason="another"),
    }
    connection = samples.Connection()
    for name, state in commits.items():
        began = time.process_time()
        frame = connection.encoder.encode(samples.update(state))
        encoded = time.process_time()
        connection.decoder.decode(frame)
        encode_ms, decode_ms = (encoded - began) * 1e3, (time.process_time() - encoded) * 1e3
        print(f"  {name}: {len(frame)} B, {encode_ms:.1f} ms to encode, {decode_ms:.1f} to decode")
    for name, secret in (("with a secret", b"secret"), ("with --insecure", b"")):
        codec = BackendValueCodec(RendezvousSpec("job", "a", JobSettings(), secret=secret))
        began = time.process_time()
        value = codec.encode(StateAnnouncement(replaced.leader, replaced, True, True))
        print(f"  stored {name}: {len(value)} B, {(time.process_time() - began) * 1e3:.1f} ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, nargs="*", default=[1024, 4096])
    open_files.raise_limit()
    samples.Connection().send(samples.update(samples.make_state(1)))  # builds the decoders
    for size in parser.parse_args().sizes:
        print(f"{size} nodes")
        measure_commits(size)
        for ranks in (0, 8):
            asyncio.run(measure_messages(size, ranks))


if __name__ == "__main__":
    main()
