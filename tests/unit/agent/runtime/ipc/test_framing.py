"""Sending and receiving IPC messages and descriptors."""

import os
import socket
import struct

import pytest
from hypothesis import given
from hypothesis import strategies as st

from elasticd.agent.runtime.ipc import framing, helper_messages, worker_messages
from elasticd.agent.runtime.ipc.connection import IpcConnection


def deliver(data, piece=1 << 16):
    sender, receiver = socket.socketpair()
    connection = IpcConnection(receiver)
    with sender, receiver:
        messages = []
        for start in range(0, len(data), piece):
            sender.sendall(data[start : start + piece])
            messages += [message for message, _ in iter(connection.poll, None)]
        return messages


def frame(body):
    return struct.pack("!IB", len(body), 0) + body


@given(st.lists(st.text(), max_size=4), st.integers(1, 50))
def test_messages_arrive_intact_however_the_stream_is_split(texts, piece):
    messages = [worker_messages.GiveUpRequest(text + "\udcff", 1) for text in texts]
    assert deliver(b"".join(map(framing.encode, messages)), piece) == messages


def test_descriptors_stay_with_their_message():
    sender, receiver = map(IpcConnection, socket.socketpair())
    read_end, write_end = os.pipe()
    sender.send(worker_messages.StepCompleted(1))
    sender.send(helper_messages.ServeTCPStore("x", 2), [write_end])
    assert receiver.receive() == (worker_messages.StepCompleted(1), [])
    message, (fd,) = receiver.receive()
    os.write(fd, b"x")
    assert (message, os.read(read_end, 1), os.get_inheritable(fd)) == (
        helper_messages.ServeTCPStore("x", 2),
        b"x",
        False,
    )


def test_a_later_releases_types_and_fields_are_skipped():
    later = frame(b'{"type": "Novel"}') + frame(b'{"type": "Stepped", "step": 3, "loss": 1}')
    assert deliver(later) == [worker_messages.StepCompleted(3)]


@pytest.mark.parametrize(
    "data",
    [
        frame(b"[]"),
        frame(b"\xff"),
        frame(b'{"type": "Stepped"}'),
        frame(b'{"type": "Stepped", "step": "3"}'),
        frame(b"[" * 50_000),
        struct.pack("!IB", framing.MAX_BODY_BYTES + 1, 0),
        struct.pack("!IB", 2, 1) + b"{}",
    ],
    ids=range(7),
)
def test_an_invalid_frame_is_rejected(data):
    with pytest.raises(framing.IpcProtocolError):
        deliver(data)


def test_progress_is_dropped_rather_than_waited_for():
    sender, receiver = map(IpcConnection, socket.socketpair())
    for step in range(20_000):
        sender.try_send(worker_messages.StepCompleted(step))
    steps = [message.step for message, _ in iter(receiver.poll, None)]
    assert steps == list(range(len(steps)))
    assert 0 < len(steps) < 20_000


def test_a_field_that_an_earlier_release_does_not_send_has_its_default():
    body = b'{"type": "Assign", "run": "r", "generation": 1, "env": {}}'
    assert framing.decode(body) == worker_messages.RankAssignment("r", 1, {})
