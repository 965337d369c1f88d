"""Messages and store values as bytes: versioned JSON, checked on the way in, and signed."""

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
    pass


class WrongSecretError(MalformedError):
    """A well-formed store value with another signature. Anybody may have written its `notice`."""

    def __init__(self, notice: StateAnnouncement) -> None:
        super().__init__("a job with another secret")
        self.announcement = notice


# The tag of a StateAnnouncement is stored in the rendezvous backend, so it must not change.
_TYPES_BY_TAG: dict[str, type[PeerMessage]] = {
    "Heartbeat": messages.Heartbeat,
    "LeaderUpdate": messages.LeaderUpdate,
    "Notice": StateAnnouncement,
    "VoteRequest": messages.VoteRequest,
    "VoteResponse": messages.VoteResponse,
    "JoinRejected": messages.JoinRejected,
    "CommandRequest": messages.CommandRequest,
    "PeerQuery": PeerQuery,
    "PeerReply": PeerReply,
}
_TAGS_BY_TYPE = {kind: tag for tag, kind in _TYPES_BY_TAG.items()}


def encode(message: PeerMessage) -> bytes:
    # Unlike msgspec's encoder, `json` accepts a path that is not valid UTF-8.
    content = [_TAGS_BY_TYPE[type(message)], msgspec.to_builtins(message)]
    return json.dumps(content, separators=(",", ":")).encode()


def decode(data: bytes) -> PeerMessage:
    try:
        kind, content = json.loads(data, parse_constant=_reject_constant)
        message = msgspec.convert(content, _TYPES_BY_TAG[kind], str_keys=True)
        net.split_address(message.sender.address)
        if (
            isinstance(message, messages.Heartbeat)
            and not 0 < (message.report.store_port or 1) < 65536
        ):
            raise ValueError("no such port")
        if record := getattr(message, "cluster_state", None):
            _validate_cluster_state(record)
    except (ValueError, KeyError, TypeError, RecursionError, OverflowError) as error:
        raise MalformedError(type(error).__name__) from None
    return message


def decode_announcement(data: bytes) -> StateAnnouncement:
    """Decodes the contents of a store's value, which always has a record."""
    with contextlib.suppress(MalformedError):
        if isinstance(notice := decode(data), StateAnnouncement) and notice.cluster_state:
            return notice
    raise MalformedError(MALFORMED_VALUE)


class MessageSigner:
    """Without a secret, a signature only tells one job from another, and damage from a value."""

    def __init__(self, job_id: str, secret: bytes) -> None:
        self._key = hmac.digest(secret, job_id.encode(errors="surrogateescape"), "sha256")

    def sign(self, context: bytes, data: bytes) -> bytes:
        signature = hmac.new(self._key, context, "sha256")
        signature.update(data)
        return signature.digest()[:SIGNATURE_BYTES]

    def encode_signed(self, notice: StateAnnouncement) -> bytes:
        data = encode(notice)
        return b" ".join([_SIGNED_PREFIX, self.sign(_SIGNED_PREFIX, data).hex().encode(), data])

    def decode_signed(self, value: bytes) -> StateAnnouncement:
        mark, _, data = _split_signed_value(value)
        if mark != _SIGNED_PREFIX or len(data) > MAX_MESSAGE_BYTES:
            raise MalformedError("a value that this release cannot read: choose another --rdzv-id")
        notice = decode_announcement(data)
        if not self.has_valid_signature(value):
            raise WrongSecretError(notice)
        return notice

    def has_valid_signature(self, value: bytes) -> bool:
        _, signature, data = _split_signed_value(value)
        return hmac.compare_digest(signature, self.sign(_SIGNED_PREFIX, data).hex().encode())


def _split_signed_value(value: bytes) -> tuple[bytes, bytes, bytes]:
    """Returns a store value's format mark, signature and data."""
    mark, _, rest = value.partition(b" ")
    signature, _, data = rest.partition(b" ")
    return mark, signature, data


def _validate_cluster_state(record: ClusterState) -> None:
    job = record.job
    if not re.fullmatch(r"\d{6,12}-\w+", record.version.cluster_id) or not re.fullmatch(
        r"\w+", job.run_id
    ):
        raise ValueError("a bad name")
    for peer in (record.leader, *(member.peer for member in record.members)):
        net.split_address(peer.address)
    if job.live:
        net.split_address(job.store_address)
        seats = [member.node_rank for member in record.members if member.active]
        if len(set(seats)) != len(seats) or not all(
            seat in range(job.node_count) for seat in seats
        ):
            raise ValueError("bad seats")


def _reject_constant(constant: str) -> None:
    raise ValueError(constant)
