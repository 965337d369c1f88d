"""One agent's part in agreeing on the record: it seeks a leader, follows one, or is one.

seeker --hears a leader--> follower --leader silent, exited or left--> seeker
seeker --wins, or founds the run--> leader --a newer record, or no majority--> seeker
"""

from dataclasses import dataclass

from elasticd.agent.core import events
from elasticd.agent.core.actions import Note, Watch
from elasticd.agent.core.knowledge import Knowledge
from elasticd.agent.core.leader import Leader
from elasticd.agent.core.messages import (
    Beat,
    Canvass,
    Lead,
    Message,
    Notice,
    Order,
    Refusal,
    Report,
    Vote,
)
from elasticd.agent.core.record import Peer, Record
from elasticd.agent.core.seeker import Seeker

# A leader mends a damaged store value within a beat or two. One that lasts is a stranger's.
_BAD_VALUE_S = 2.0


@dataclass
class Follower:
    leader: Peer
    heard_at: float
    due: float
    trouble: tuple[float, str] | None = None  # the leader's


class Membership:
    def __init__(self, known: Knowledge, now: float) -> None:
        self._known = known
        self._timeout_s = known.settings.node_timeout
        self.role: Seeker | Follower | Leader = Seeker(known, now)
        self.refusal: str | None = None
        self._bad_value_since: dict[int, float] = {}
        self._awake_at = now
        self._is_spare = False
        known.actions.append(Watch(True))

    def trouble(self, now: float) -> tuple[float, str] | None:
        """Since when and why nothing can be committed, as far as this node can tell."""
        role = self.role
        if isinstance(role, Seeker):
            return role.since, role.reason
        return role.trouble(now) if isinstance(role, Leader) else role.trouble

    def may_have_a_rival(self, now: float) -> bool:
        """Has this node been cut off for so long that idle nodes could have formed a group?"""
        role, record = self.role, self._known.committed
        if isinstance(role, Follower) or record is None:
            return False
        since = role.heard_at if isinstance(role, Seeker) else role.pending_since
        if (isinstance(role, Leader) and not role.pending) or now < since + 2 * self._timeout_s:
            return False
        idle = [
            member.peer
            for member in record.members
            if not (member.active or member.lost or member.quarantine)
        ]
        if isinstance(role, Leader):
            contacts = map(role.roster.of, idle)
            return (
                sum(not c or role.roster.is_silent(c, now) for c in contacts)
                >= record.settings.min_nodes
            )
        return sum(peer.name not in role.company for peer in idle) >= record.settings.min_nodes

    def tell(self, report: Report, now: float) -> None:
        if report != self._known.report:
            self._known.report = report
            if not isinstance(self.role, Seeker):
                self.role.due = now

    def handle(self, event: events.Tick | events.ClusterEvent, now: float) -> None:
        self._notice_suspension(now)
        known, role = self._known, self.role
        before = known.committed
        match event:
            case events.Tick() if now >= role.due:
                self._tick(now)
            case events.Received(message):
                self._receive(message, now)
            case events.Refused(address):
                self._refused(address, now)
            case events.Seen() | events.Swapped() | events.StoreFailed():
                self._observe(event, now)
            case events.Surveyed(survey) if isinstance(role, Leader):
                role.surveyed(survey, now)
            case events.Hosting():
                known.hosting = True
                role.due = now
            case events.Forced() if self.trouble(now) and not known.policy.store_decides:
                self._seek(now).force((known.me.name,))
        self._change_role(now)
        if self.refusal and not known.was_admitted:
            known.forget_unjoined_run()
        if known.record and known.record is not before:
            self._announce_if_spare(known.record, now)

    def _announce_if_spare(self, record: Record, now: float) -> None:
        """Tells the operator why this node runs no workers, each time that it becomes a spare."""
        job, member = record.job, record.member(self._known.me)
        if member is None or member.active or member.quarantine:
            self._is_spare = False
            return
        if self._is_spare or not job.live:
            return
        available = sum(not (other.lost or other.quarantine) for other in record.members)
        will_grow = record.settings.size_for(available) > job.size
        if not (will_grow and job.may_restart(record.settings)):
            self._is_spare = True
            text = "this node is a spare: it runs no workers until the job can use another node"
            note = Note(round(now, 6), "notice", job.generation, {"text": text})
            self._known.actions.append(note)

    def _notice_suspension(self, now: float) -> None:
        """An agent that was suspended blames nobody for the silence."""
        if now - self._awake_at > self._timeout_s / 2:
            if isinstance(self.role, Leader):
                self.role.roster.forgive(now)
            elif isinstance(self.role, Follower):
                self.role.heard_at = now
        self._awake_at = now

    def _tick(self, now: float) -> None:
        role, known = self.role, self._known
        if not isinstance(role, Follower):
            role.tick(now)
        elif now >= role.heard_at + self._timeout_s:
            self._seek(now).heard_at = role.heard_at
        else:
            known.send(role.leader.address, known.beat(now))
            role.due = min(now + known.settings.beat_s, role.heard_at + self._timeout_s)
        for store, since in self._bad_value_since.items():
            seen = known.sightings.get(store)
            if seen and seen.problem and now > since + _BAD_VALUE_S and not known.was_admitted:
                self.refusal = seen.problem

    def _receive(self, message: Message, now: float) -> None:
        role, known = self.role, self._known
        match message:
            case Lead():
                self._hear_leader(message, now)
            case Beat() if isinstance(role, Leader):
                role.hear(message, now)
            case Beat():
                if isinstance(role, Seeker) and message.settings.matches(known.settings):
                    role.meet(message, now)
                self._answer(message)
            case Notice():
                learned = self._learn(message, message.led, now)
                if isinstance(self.role, Seeker) and not message.led and message.is_answer:
                    self.role.meet(message, now)
                if not (learned or message.is_answer):
                    self._answer(message)
            case Canvass():
                if isinstance(role, Follower) and role.leader == message.sender:
                    role = self._seek(now)  # it has stepped down
                if isinstance(role, Seeker):
                    role.vote(message, now)
                else:
                    self._answer(message)
            case Vote() if isinstance(role, Seeker):
                role.count(message)
            case Order() if isinstance(role, Leader):
                role.obey(message, now)
            case Order() if isinstance(role, Follower) and message.sender == known.me:
                known.send(role.leader.address, message)
            case Refusal() if message.instance == known.me.instance:
                self.refusal = f"the job refused this node: {message.reason}"

    def _answer(self, message: Message) -> None:
        notice = self._known.notice(led=not isinstance(self.role, Seeker), is_answer=True)
        self._known.send(message.sender.address, notice)

    def _learn(self, notice: Notice, led: bool, now: float) -> bool:
        known, before = self._known, self._known.accepted
        have_leader = not isinstance(self.role, Seeker)
        if not (notice.record and known.learn(notice.record, notice.committed, led, have_leader)):
            return False
        if before is None or before.leader != notice.record.leader:
            self._seek(now).new_leader(now)
        return True

    def _hear_leader(self, lead: Lead, now: float) -> None:
        known, before = self._known, (self._known.accepted, self._known.committed)
        if known.accepted and known.accepted.stamp == lead.committed:
            known.commit(known.accepted)
        if lead.record:
            have_leader = not isinstance(self.role, Seeker)
            known.learn(lead.record, lead.committed == lead.newest, True, have_leader)
        record, role = known.accepted, self.role
        is_current = record is not None and record.leader == lead.sender
        if record is None or not is_current or record.stamp.epoch < known.promised:
            if lead.record is None or is_current:
                known.send(lead.sender.address, known.beat(now))
            if record and (lead.record or record.stamp > lead.newest):
                self._answer(lead)
            return
        if record.is_vacant and known.is_settled:
            if known.committed is not before[1]:
                known.send(lead.sender.address, known.beat(now))
            self._seek(now)
            return
        if not (isinstance(role, Follower) and role.leader == lead.sender):
            if not isinstance(role, Follower):
                known.actions.append(Watch(False))
                known.sightings.clear()
            role = self.role = Follower(lead.sender, now, now)
        role.heard_at = now
        known.obey(lead.directive)
        known.copy_account(lead.account, now)
        since = role.trouble[0] if role.trouble else now
        role.trouble = (since, lead.trouble) if lead.trouble else None
        if (
            record is not before[0]
            or known.committed is not before[1]
            or record.stamp != lead.newest
        ):
            role.due = now

    def _refused(self, address: str, now: float) -> None:
        role, record = self.role, self._known.accepted
        if isinstance(role, Leader):
            role.roster.refused(address)
            role.due = now
        elif record and record.leader.address == address:
            seeker = self._seek(now)
            if not seeker.refused:
                seeker.refused, seeker.due = True, now

    def _observe(
        self, event: events.Seen | events.Swapped | events.StoreFailed, now: float
    ) -> None:
        role, known = self.role, self._known
        if not known.store_failures:
            known.store_failed_at = now
        known.observe(event)
        if isinstance(role, Follower):
            known.sightings.clear()
        elif isinstance(event, events.Swapped):
            if isinstance(role, Leader):
                role.swapped(event, now)
        elif isinstance(event, events.StoreFailed):
            if event.final and not known.was_admitted:
                self.refusal = event.reason
            if isinstance(role, Seeker) and event.store == 0:
                role.store_changed(False, now)
        else:
            if event.problem:
                self._bad_value_since.setdefault(event.store, now)
            else:
                self._bad_value_since.pop(event.store, None)
            if isinstance(role, Leader):
                role.see(event, now)
            if not isinstance(role, Leader) or role.deposed:
                self._see(event, self._seek(now), now)

    def _see(self, seen: events.Seen, seeker: Seeker, now: float) -> None:
        known, record = self._known, seen.notice.record if seen.notice else None
        if seen.store == 0:
            seeker.store_changed(True, now)
        if seen.notice is None or record is None:
            return
        mine = known.accepted
        foreign = mine is not None and mine.stamp.lineage != record.stamp.lineage
        is_truth = known.policy.store_decides and (
            record.settings.matches(known.settings) or record.job.verdict
        )
        is_sequel = mine and record.job.verdict and record.job.generation > mine.job.generation
        if foreign and (is_truth or is_sequel):
            known.accept(record, committed=True)
            seeker.new_leader(now)
        else:
            self._learn(seen.notice, False, now)

    def _seek(self, now: float) -> Seeker:
        role, known = self.role, self._known
        if isinstance(role, Seeker):
            return role
        seeker = self.role = Seeker(known, now)
        if isinstance(role, Follower):
            known.actions.append(Watch(True))
        elif 0 in known.sightings:
            seeker.store_changed(True, now)
        return seeker

    def _change_role(self, now: float) -> None:
        role, known = self.role, self._known
        if isinstance(role, Leader) and role.deposed:
            self._seek(now)
        elif isinstance(role, Seeker) and role.claim:
            old = known.accepted
            self.role = leader = Leader(known, role.claim, now)
            # Everyone else gets the full time to find the new leader. These have had theirs.
            for name, contact in leader.roster.contacts.items():
                was_leader = old is not None and contact.peer == old.leader
                if contact.peer != known.me and (
                    was_leader or (role.overrides and name not in role.company)
                ):
                    contact.heard_at = role.heard_at
                    if was_leader and role.refused:
                        leader.roster.refused(contact.peer.address)
            for peer, _ in role.company.values():
                known.send(peer.address, known.notice(led=True, is_answer=True))
