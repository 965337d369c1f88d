"""Compares checksums with the bare hash library, and a replica with a bare loopback copy.

Two nodes have a data process each. They share one event loop, whose lateness is measured. The bare
versions use the same buffers and the same number of threads, on memory that is already mapped.
Only weights are tested for non-finite values. They are a third of the state under Adam, and at
worst all of it. The run needs twice the largest size of free memory.
"""

import argparse
import asyncio
import contextlib
import math
import os
import socket
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import xxhash

from elasticd.agent.snapshots.data_process import memory
from tests.data_plane import data_node

TICK_S = 0.005


def split(size: int, count: int) -> list[memory.ByteRange]:
    return list(memory.split_range(0, size, math.ceil(size / count)))


def bare_hash(fd: int, size: int, threads: int) -> float:
    view = memory.map_window(fd, 0, size)
    pieces = [view[start : start + length] for start, length in split(size, threads)]
    with ThreadPoolExecutor(threads) as pool:
        began = time.perf_counter()
        list(pool.map(lambda piece: xxhash.xxh3_64(piece).digest(), pieces))
        return time.perf_counter() - began


def bare_copy(source: int, target: int, size: int, streams: int) -> float:
    view = memory.map_window(target, 0, size)

    def send(sock: socket.socket, start: int, length: int) -> None:
        while length:
            count = os.sendfile(sock.fileno(), source, start, length)
            start, length = start + count, length - count

    def receive(sock: socket.socket, start: int, length: int) -> None:
        for offset, count in memory.split_range(start, length, 1 << 30):
            assert sock.recv_into(view[offset : offset + count], 0, socket.MSG_WAITALL) == count

    with contextlib.ExitStack() as stack, ThreadPoolExecutor(2 * streams) as pool:
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        began, ends = time.perf_counter(), []
        for piece in split(size, streams):
            sender = stack.enter_context(socket.create_connection(listener.getsockname()))
            receiver = stack.enter_context(listener.accept()[0])
            ends += [pool.submit(send, sender, *piece), pool.submit(receive, receiver, *piece)]
        for end in ends:
            end.result()
        return time.perf_counter() - began


def peak_bytes(pid: int) -> int:
    return int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0]) << 10


class Stopwatch:
    """Collects the durations of the product's calls, and how late the event loop was in them."""

    def __init__(self) -> None:
        self.seconds: dict[str, list[float]] = {}
        self.worst_lateness_s = 0.0

    async def time(self, name: str, work):
        began, task = time.perf_counter(), asyncio.ensure_future(work)
        while not task.done():
            due = time.perf_counter() + TICK_S
            await asyncio.wait([task], timeout=TICK_S)
            self.worst_lateness_s = max(self.worst_lateness_s, time.perf_counter() - due)
        self.add(name, time.perf_counter() - began)
        return task.result()

    def add(self, name: str, seconds: float) -> None:
        self.seconds.setdefault(name, []).append(seconds)


async def measure(gib: float, rounds: int) -> dict[str, float]:
    weights = np.random.default_rng(0).normal(0, 0.02, 1 << 18).astype("f4")
    size = int(gib * 1024) << 20
    watch = Stopwatch()
    async with data_node("a") as a, data_node("b") as b:
        b.data.start()
        buffer = await a.add_shard(weights.tobytes(), repeat=size >> 20)
        threads = a.data.thread_count

        async def time_checksums(name: str, float_ranges: list[list[int]]) -> None:
            assert await watch.time(name, a.data.append_checksums(buffer.fd, size, float_ranges))

        async def time_tested(dtype: str, width: int, mask: int) -> None:
            for name, length in ("with Adam", size // 3 // width * width), ("weights only", size):
                await time_checksums(f"checksums, {dtype} {name}", [[0, length, width, mask]])

        for _ in range(rounds):
            watch.add("bare hash", bare_hash(buffer.fd, size, threads))
            await time_checksums("checksums", [])
            await time_tested("float32", 4, 0xFF << 23)
        replica = await watch.time("first replica", a.replicate(buffer, b, math.inf))
        for _ in range(rounds):
            replica.set_shard(None)
            watch.add("bare copy", bare_copy(buffer.fd, replica.fd, size, threads))
            replica = await watch.time("replica", a.replicate(buffer, b, math.inf))
        halves = (weights.view("u4") >> 16).astype("u2").tobytes()
        for offset in range(0, size, len(halves)):
            os.pwrite(buffer.fd, halves, offset)
        for _ in range(rounds):
            watch.add("bare hash, bfloat16", bare_hash(buffer.fd, size, threads))
            await time_tested("bfloat16", 2, 0x7F80)
        process_bytes = max(peak_bytes(node.data.pid) for node in (a, b))
        total_bytes = a.pool.total_bytes + b.pool.total_bytes + 2 * process_bytes
    medians = {name: statistics.median(values) for name, values in watch.seconds.items()}
    print(f"{gib:g} GiB, {threads} threads")
    for name, seconds in medians.items():
        bare_hash_name = "bare hash, bfloat16" if "bfloat16" in name else "bare hash"
        bare_s = medians["bare copy" if "replica" in name or "copy" in name else bare_hash_name]
        print(f"  {name:<34}{size / seconds / 1e9:6.2f} GB/s, {bare_s / seconds:.2f} of bare")
    print(f"  the event loop was at most {watch.worst_lateness_s * 1000:.1f} ms late")
    print(f"  a data process used at most {process_bytes >> 20} MiB", flush=True)
    seconds = medians["checksums, float32 with Adam"] + medians["replica"]
    return {"time": seconds, "memory": total_bytes}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gib", nargs="+", type=float, default=[0.4, 4])
    parser.add_argument("--rounds", type=int, default=15)
    args = parser.parse_args()
    results = [asyncio.run(measure(gib, args.rounds)) for gib in args.gib]
    for name, first in results[0].items():
        ratio = results[-1][name] / first
        print(f"{name} at {args.gib[-1]:g} GiB is {ratio:.1f} times that at {args.gib[0]:g} GiB")


if __name__ == "__main__":
    main()
