"""The leader's view of the nodes. It is not stored: the next leader learns it from their beats."""

from dataclasses import dataclass, field
from typing import Any

from elasticd.agent.core.messages import Beat, Phase, Report
from elasticd.agent.core.record import Peer, Stamp
from elasticd.agent.core.settings import Settings
from elasticd.agent.core.vitals import Vitals

MAX_NODES = 16_384


@dataclass
class Contact:
    peer: Peer
    since: float
    heard_at: float
    report: Report | None = None
    accepted: Stamp | None = None
    knows_commit: bool = False
    vitals: Vitals = field(default_factory=Vitals)
    detail: dict[str, Any] = field(default_factory=dict)
    gone: str | None = None  # why it is known to have exited
    troubled_at: float | None = None  # when it first told of its present failure
    leaving_at: float | None = None


class Roster:
    def __init__(self, settings: Settings, now: float) -> None:
        self._settings = settings
        self.began_at = now
        # The job counts as stalled only once the nodes have had a moment to say otherwise.
        self.progress_at = now - settings.node_timeout / 2 + settings.beat_s / 2
        self.contacts: dict[str, Contact] = {}  # by name
        self._by_address: dict[str, Contact] = {}
        self._by_wanted_seat: dict[int, Contact] = {}
        self._waiting: dict[str, float] = {}  # rivals for a name or a seat, and since when

    def add(self, peer: Peer, now: float) -> Contact:
        if earlier := self._by_address.get(peer.address):
            earlier.gone = earlier.gone or "its agent was restarted"
        self.remove(peer.name)
        contact = self.contacts[peer.name] = self._by_address[peer.address] = Contact(
            peer, now, now
        )
        if peer.wanted_seat is not None and self._settings.rdzv_backend == "static":
            self._by_wanted_seat[peer.wanted_seat] = contact
        return contact

    def remove(self, name: str) -> None:
        if contact := self.contacts.pop(name, None):
            contact.gone = contact.gone or "it was given up"
            if self._by_address.get(contact.peer.address) is contact:
                del self._by_address[contact.peer.address]

    def of(self, peer: Peer) -> Contact | None:
        contact = self.contacts.get(peer.name)
        return contact if contact and contact.peer.instance == peer.instance else None

    def objection(self, peer: Peer, now: float) -> str | None:
        """Why a newcomer is refused; empty if it has to wait; None if it may come in.

        It may be the successor of the node that has its name. That one gets to show that it lives.
        """
        if len(self.contacts) >= MAX_NODES:
            return f"the job has {MAX_NODES} nodes already"
        claims = {"--node-name": self.contacts.get(peer.name)}
        if peer.wanted_seat is not None:
            claims["--node-rank"] = self._by_wanted_seat.get(peer.wanted_seat)
        for flag, holder in claims.items():
            if holder is None or holder.gone or holder.peer.address == peer.address:
                continue
            if holder.report and holder.report.leaving:
                return ""
            if len(self._waiting) > MAX_NODES:
                self._waiting.clear()
            # A beat that was already on its way proves nothing.
            if (
                holder.heard_at
                <= self._waiting.setdefault(peer.instance, now) + self._settings.beat_s
            ):
                return ""
            return f"{holder.peer.name} at {holder.peer.address} has this {flag}: choose another"
        return None

    def hear(self, beat: Beat, now: float) -> bool:
        """Returns whether there is anything new to decide on."""
        contact = self.of(beat.sender) or self.add(beat.sender, now)
        report = beat.report
        news = (contact.report, contact.accepted, contact.knows_commit)
        if beat.vitals.quiet_s is not None:
            self.progress_at = max(self.progress_at, now - max(0, beat.vitals.quiet_s))
        if report.phase not in (Phase.FAILING, Phase.FAILED):
            contact.troubled_at = None
        elif contact.troubled_at is None:
            contact.troubled_at = now
        if report.leaving and contact.leaving_at is None:
            contact.leaving_at = now
        contact.heard_at, contact.report = now, report
        contact.accepted, contact.knows_commit = beat.accepted, beat.committed
        contact.vitals, contact.detail = beat.vitals, beat.detail
        return news != (report, beat.accepted, beat.committed)

    def refused(self, address: str) -> None:
        if contact := self._by_address.get(address):
            contact.gone = "its agent has exited"

    def forgive(self, now: float) -> None:
        """This agent was suspended, so the silence was its own."""
        for contact in self.contacts.values():
            contact.heard_at = now

    def is_silent(self, contact: Contact, now: float) -> bool:
        return now - contact.heard_at >= self._settings.node_timeout

    def loss(self, contact: Contact, training: bool, now: float) -> str | None:
        """Why a node counts as lost. While the job makes progress, its workers must be alive."""
        if contact.gone:
            return contact.gone
        stalled = now - self.progress_at >= self._settings.node_timeout / 2
        if self.is_silent(contact, now) and (stalled or not training):
            return f"it was silent for {now - contact.heard_at:.1f} s"
        return None
