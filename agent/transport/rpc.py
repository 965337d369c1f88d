from typing import Any

from elasticd.agent.core.messages import PeerMessage


class PeerQuery(PeerMessage, frozen=True):
    """Between engines, past the core."""

    request_id: int
    topic: str
    question: dict[str, Any]


class PeerReply(PeerMessage, frozen=True):
    request_id: int
    content: dict[str, Any]
