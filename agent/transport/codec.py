"""Encodes, validates and signs the messages between agents.

A message is the JSON array `[TAG, FIELDS]`. A rendezvous backend stores a `StateAnnouncement` in
the same form.
"""

import contextlib
import hmac
import json
import re

import msgspec

from elasticd.agent import net
from elasticd.agent.core import messages
from elasticd.agent.core.messages import PeerMessage, StateAnnouncement
from elasticd.agent.core.model.cluster_state import ClusterState
from elasticd.agent.transport.rpc import PeerQuery, PeerReply

MAX_MESSAGE_BYTES = 4 << 20
SIGNATURE_BYTES = 16
MALFORMED_VALUE = "a malformed value: choose another --rdzv-id"
_SIGNED_PREFIX = b"elasticd-1"


class MalformedError(ValueError):
    """A message or a stored value cannot be used.

    For a stored value, the text completes the sentence "The backend holds ...".
    """


class WrongSecretError(MalformedError):
    """A stored value is well formed but has the wrong signature. `announcement` is unverified."""

    def __init__(self, announcement: StateAnnouncement) -> None:
        super().__init__("a job with another secret")
        self.announcement = announcement


_TYPES_BY_TAG: dict[str, type[PeerMessage]] = {
    "Notice": StateAnnouncement,  # this tag is stored, so it must not change
    "Heartbeat": messages.Heartbeat,
    "LeaderUpdate": messages.LeaderUpdate,
    "VoteRequest": messages.VoteRequest,
    "VoteResponse": messages.VoteResponse,
    "JoinRejected": messages.JoinRejected,
    "CommandRequest": messages.CommandRequest,
    "PeerQuery": PeerQuery,
    "PeerReply": PeerReply,
}
_TAGS_BY_TYPE = {message_type: tag for tag, message_type in _TYPES_BY_TAG.items()}


def encode(message: PeerMessage) -> bytes:
    # Unlike msgspec's encoder, `json` accepts a path that is not valid UTF-8.
    content = [_TAGS_BY_TYPE[type(message)], msgspec.to_builtins(message)]
    return json.dumps(content, separators=(",", ":")).encode()


def decode(data: bytes) -> PeerMessage:
    """Returns a validated message, or raises MalformedError."""
    try:
        tag, fields = json.loads(data, parse_constant=_reject_constant)
        message = msgspec.convert(fields, _TYPES_BY_TAG[tag], str_keys=True)
        _validate(message)
    except (ValueError, KeyError, TypeError, RecursionError, OverflowError) as error:
        raise MalformedError(type(error).__name__) from None
    return message


def decode_announcement(data: bytes) -> StateAnnouncement:
    """Decodes the content of a stored value, which must include a cluster state."""
    with contextlib.suppress(MalformedError):
        message = decode(data)
        if isinstance(message, StateAnnouncement) and message.cluster_state:
            return message
    raise MalformedError(MALFORMED_VALUE)


class MessageSigner:
    """Signs with a key derived from the job's id and secret.

    With an empty secret, anybody can sign. A signature then only tells jobs apart and detects
    corruption.
    """

    def __init__(self, job_id: str, secret: bytes) -> None:
        self._key = hmac.digest(secret, job_id.encode(errors="surrogateescape"), "sha256")

    def sign(self, context: bytes, data: bytes) -> bytes:
        signature = hmac.new(self._key, context, "sha256")
        signature.update(data)
        return signature.digest()[:SIGNATURE_BYTES]

    def encode_signed(self, announcement: StateAnnouncement) -> bytes:
        """Returns the unencrypted form of a stored value: `elasticd-1 SIGNATURE JSON`."""
        data = encode(announcement)
        return b" ".join([_SIGNED_PREFIX, self._sign_value(data), data])

    def decode_signed(self, value: bytes) -> StateAnnouncement:
        prefix, _, data = _split_signed_value(value)
        if prefix != _SIGNED_PREFIX or len(data) > MAX_MESSAGE_BYTES:
            raise MalformedError("a value that this release cannot read: choose another --rdzv-id")
        announcement = decode_announcement(data)
        if not self.has_valid_signature(value):
            raise WrongSecretError(announcement)
        return announcement

    def has_valid_signature(self, value: bytes) -> bool:
        _, signature, data = _split_signed_value(value)
        return hmac.compare_digest(signature, self._sign_value(data))

    def _sign_value(self, data: bytes) -> bytes:
        return self.sign(_SIGNED_PREFIX, data).hex().encode()


def _split_signed_value(value: bytes) -> tuple[bytes, bytes, bytes]:
    """Returns the format prefix, the signature and the data of a stored value."""
    prefix, _, rest = value.partition(b" ")
    signature, _, data = rest.partition(b" ")
    return prefix, signature, data


def _validate(message: PeerMessage) -> None:
    """Raises ValueError for fields that have the right type but would break the receiver."""
    net.split_address(message.sender.address)
    if isinstance(message, messages.Heartbeat):
        port = message.report.store_port
        if port and not 0 < port < 65536:
            raise ValueError(f"invalid port {port}")
    elif isinstance(message, messages.LeaderUpdate | StateAnnouncement) and message.cluster_state:
        _validate_cluster_state(message.cluster_state)


def _validate_cluster_state(state: ClusterState) -> None:
    job = state.job
    if not re.fullmatch(r"\d{6,12}-\w+", state.version.cluster_id):
        raise ValueError("invalid cluster id")
    if not re.fullmatch(r"\w+", job.run_id):
        raise ValueError("invalid run id")
    net.split_address(state.leader.address)
    for member in state.members:
        net.split_address(member.peer.address)
    if job.live:
        net.split_address(job.store_address)
        node_ranks = [member.node_rank for member in state.members if member.active]
        are_unique = len(set(node_ranks)) == len(node_ranks)
        if not are_unique or any(rank not in range(job.node_count) for rank in node_ranks):
            raise ValueError("invalid node ranks")


def _reject_constant(constant: str) -> None:
    """Rejects NaN and Infinity, which `json` would otherwise accept."""
    raise ValueError(constant)
