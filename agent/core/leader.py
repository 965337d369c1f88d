"""The leader: hears the nodes, proposes one record at a time, and gets it committed."""

import math
from dataclasses import replace

from elasticd.agent.core import events, goodput
from elasticd.agent.core.actions import Attend, TakeSurvey
from elasticd.agent.core.admission import Admission
from elasticd.agent.core.coordinator import Coordinator
from elasticd.agent.core.knowledge import Knowledge
from elasticd.agent.core.ledger import Ledger, Scene
from elasticd.agent.core.messages import Beat, Lead, Notice, Order, Phase, Refusal
from elasticd.agent.core.record import JobState, Record
from elasticd.agent.core.roster import Roster
from elasticd.agent.core.scout import Survey


class Leader:
    def __init__(self, known: Knowledge, first: Record, now: float) -> None:
        self._known = known
        self._timeout_s = known.settings.node_timeout
        self.roster = Roster(known.settings, now)
        for member in first.members:
            if not member.lost:
                self.roster.add(member.peer, now)
        self.roster.add(known.me, now)
        self._admission = Admission(known)
        self._ledger = Ledger(first.stamp, now)
        self._coordinator = Coordinator(known.policy, self.roster, self._ledger)
        self.record: Record | None = None  # the last that this leader got committed
        self.pending: Record | None = None
        self.pending_since = now
        self.deposed = False
        self.due = self._beat_at = now
        self._ended_at: float | None = None
        self._claimed_version = known.sightings[0].version if 0 in known.sightings else None
        self._propose(first, now)

    @property
    def newest(self) -> Record:
        newest = self.pending or self.record
        assert newest is not None
        return newest

    def trouble(self, now: float) -> tuple[float, str] | None:
        known = self._known
        failure = known.store_failures.get(0) if known.policy.store_decides else None
        if self.pending and now > self.pending_since + known.settings.beat_s:
            who = (
                "the store does not answer" if known.policy.store_decides else "no majority answers"
            )
            return self.pending_since, failure or who
        return (known.store_failed_at, failure) if failure else None

    def is_needed(self, now: float) -> bool:
        """After its last record, a leader stays until the others have that."""
        if self._ended_at is None or self.record is None:
            return True
        if now > self._ended_at + self._timeout_s:
            return False
        stamp = self.record.stamp
        return bool(self._known.swapping) or any(
            not (contact.gone or (contact.accepted == stamp and contact.knows_commit))
            for contact in self.roster.contacts.values()
            if contact.peer != self._known.me
        )

    def hear(self, beat: Beat, now: float) -> None:
        known, peer = self._known, beat.sender
        if self.record is None and known.policy.store_decides:
            return  # it may yet turn out that another was quicker
        if self.roster.of(peer) is None:
            if self._ended_at is not None and peer.name not in self.newest.by_name:
                return  # it wants the next run
            objection = self._admission.objection(beat, self.newest.job.run, now)
            if objection is None:
                objection = self.roster.objection(peer, now)
            if objection:
                known.send(peer.address, Refusal(known.me, peer.instance, objection))
            if objection is not None:
                return
        stamp = self.newest.stamp
        if beat.accepted and beat.accepted.lineage == stamp.lineage and beat.promised > stamp.epoch:
            known.promise(max(known.promised, beat.promised))
            self.deposed = True
            return
        if beat.account and not (known.account and known.account.age >= beat.account.age):
            known.copy_account(beat.account, now)
        is_new = self.roster.of(peer) is None
        if self.roster.hear(beat, now):
            self.due = now
        lacks_record = beat.accepted != self._shared().stamp
        if is_new or lacks_record:
            known.send(peer.address, self._lead(lacks_record, now))

    def obey(self, order: Order, now: float) -> None:
        if order.verb == "checkpoint":
            self._ledger.want_save()
        else:
            self._coordinator.orders.append(order)
        self.due = now

    def surveyed(self, survey: Survey, now: float) -> None:
        self._coordinator.scout.hear(survey, now)
        self.due = now

    def see(self, seen: events.Seen, now: float) -> None:
        """Another leader's record either deposes this one, or gets written over."""
        known, self.due = self._known, now
        record = seen.notice.record if seen.notice else None
        if seen.problem and self.record is None and known.policy.store_decides:
            self.deposed = True  # a node with another secret was quicker to claim the store
        if seen.notice is None or record is None:
            return
        if record.leader == known.me and record.stamp.lineage == self.newest.stamp.lineage:
            if self.pending and record.stamp == self.pending.stamp and known.policy.store_decides:
                self._commit(now)  # the write got through, though its answer did not
        elif known.policy.store_decides:
            outrun = self.record is None and seen.version != self._claimed_version
            self.deposed = outrun or record.stamp > self.newest.stamp
        elif known.learn(record, seen.notice.committed, led=False, have_leader=True):
            self.deposed = True
        elif record.stamp.lineage != self.newest.stamp.lineage:
            known.send(seen.notice.sender.address, known.notice(led=True))

    def swapped(self, outcome: events.Swapped, now: float) -> None:
        if self.pending and outcome.version is not None and self._known.policy.store_decides:
            self._commit(now)
        self.due = now

    def tick(self, now: float) -> None:
        known, before = self._known, self.record
        self.roster.hear(known.beat(now), now)
        if self.pending and not known.policy.store_decides:
            self._count_acks(now)
        self._review_snapshots(now)
        if self.pending is None and self.record and self._ended_at is None:
            decided = self._coordinator.decide(self.record, now)
            if purpose := self._coordinator.scout.take_question():
                known.actions.append(TakeSurvey(purpose))
            if decided is None and known.policy.store_decides and self._is_outdated(0):
                stamp = replace(self.record.stamp, serial=self.record.stamp.serial + 1)
                decided = replace(self.record, stamp=stamp)
            if decided:
                self._propose(decided, now)
        self._keep_account(now)
        self._write()
        if now >= self._beat_at:
            self._beat_at = now + known.settings.beat_s
            self._broadcast(now, with_record=False)
            # A leader that has too few nodes lets its lease end: others may have enough.
            if self.record and self.record.job.state is not JobState.WAITING:
                known.actions.append(Attend())
        wake_at = self._beat_at if self.pending else min(self._beat_at, self._coordinator.wake_at)
        self.due = min(wake_at, self._ledger.wake_at) if self.record is before else now

    def _review_snapshots(self, now: float) -> None:
        record, ledger = self.record, self._ledger
        if record is None or record.job.verdict:
            return
        present = [(m, self.roster.of(m.peer)) for m in record.members if not m.lost]
        reports = {
            m.peer.name: contact.report for m, contact in present if contact and contact.report
        }
        ledger.wake_at = math.inf
        if len(reports) < len(present):
            return  # what the silent ones hold is not known, rather than gone
        job = record.job
        training = {
            name
            for name, report in reports.items()
            if job.live and (report.generation, report.phase) == (job.generation, Phase.RUNNING)
        }
        stocks = {name: report.stock for name, report in reports.items()}
        leavers = tuple(n for n in reports if reports[n].leaving or record.by_name[n].draining)
        before = ledger.directive
        ledger.review(Scene(job, stocks, training, leavers), now)
        if ledger.directive != before:
            self._known.obey(ledger.directive)
            self._broadcast(now, with_record=False)

    def _keep_account(self, now: float) -> None:
        job = self.newest.job
        timed = [
            (now - contact.heard_at, laps)
            for contact in self.roster.contacts.values()
            if (laps := contact.vitals.laps)
            and contact.report
            and contact.report.generation == job.generation
        ]
        timed.sort(key=lambda one: one[0])
        fresh = [replace(laps, tail_s=laps.tail_s + age_s) for age_s, laps in timed[:1]]
        account, (generation, at) = self._known.account, self._coordinator.timeline.last_fault
        self._known.account = goodput.follow(
            account,
            job,
            [*fresh, *(laps for _, laps in timed[1:])],
            at if account and generation == account.generation else None,
            now,
        )

    def _propose(self, record: Record, now: float) -> None:
        self.pending, self.pending_since = record, now
        if not self._known.policy.store_decides:
            self._known.accept(record, committed=False)
            self._broadcast(now, with_record=True)
            self._count_acks(now)

    def _count_acks(self, now: float) -> None:
        assert self.pending is not None
        stamp = self.pending.stamp
        acked = {
            name for name, contact in self.roster.contacts.items() if contact.accepted == stamp
        }
        acked.add(self._known.me.name)
        if all(voters.is_quorum(acked) for voters in self.pending.electorates(committed=False)):
            self._commit(now)
        elif now > self.pending_since + 2 * self._timeout_s:
            self.deposed = True

    def _commit(self, now: float) -> None:
        record, known = self.newest, self._known
        was_member = bool(self.record and self.record.member(known.me))
        self.record, self.pending = record, None
        known.accept(record, committed=True)
        self._keep_account(now)
        self._broadcast(now, with_record=known.policy.store_decides)
        if record.job.verdict or (was_member and not record.member(known.me)):
            self._ended_at = now
        self._coordinator.wake_at = math.inf

    def _write(self) -> None:
        known = self._known
        if known.policy.store_decides:
            if self.pending:
                known.swap(0, Notice(known.me, self.pending, committed=True, led=True))
        elif self.record:
            for store in [store for store in known.sightings if self._is_outdated(store)]:
                known.swap(store, Notice(known.me, self.record, committed=True, led=True))

    def _is_outdated(self, store: int) -> bool:
        seen = self._known.sightings.get(store)
        if seen is None or self.record is None:
            return False
        return not (
            seen.notice and seen.notice.record and seen.notice.record.stamp == self.record.stamp
        )

    def _shared(self) -> Record:
        """What followers get. A store's verdict on a proposal is awaited; a quorum's is theirs."""
        return (self.record if self._known.policy.store_decides else None) or self.newest

    def _lead(self, with_record: bool, now: float) -> Lead:
        shared, committed = self._shared(), self.record.stamp if self.record else None
        trouble = self.trouble(now)
        record = shared if with_record else None
        why, directive = trouble[1] if trouble else "", self._ledger.directive
        news = directive if directive.series else None
        account = self._known.account and self._known.account.until(now)
        return Lead(self._known.me, committed, shared.stamp, record, why, news, account)

    def _broadcast(self, now: float, with_record: bool) -> None:
        if self.record is None and self._known.policy.store_decides:
            return
        lead = self._lead(with_record, now)
        for contact in self.roster.contacts.values():
            if not contact.gone:
                self._known.send(contact.peer.address, lead)
