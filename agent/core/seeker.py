"""A node without a leader: finds one, or becomes one.

With a deciding store, it takes over by a compare-and-swap once the old leader is known to be gone.
Otherwise it needs the votes of a majority of the last membership, each of whom promises to follow
no earlier leader, and votes only for a record at least as new as its own.
"""

from dataclasses import dataclass, field, replace

from elasticd.agent.core.knowledge import Knowledge
from elasticd.agent.core.messages import Canvass, Message, Vote
from elasticd.agent.core.record import Electorate, Peer, Record, Stamp, found, next_lineage
from elasticd.agent.core.roster import MAX_NODES

# Nodes stand for election in the order of the membership, so that the first usually wins alone.
STAGGER_S = 0.1
# A host listens at its new store, where a job that lives elsewhere will soon leave its address.
LISTEN_S = 1.0
_ASKED_AT_ONCE = 8


@dataclass
class _Ballot:
    accepted: Stamp
    epoch: int
    binding: bool
    votes: set[str] = field(default_factory=set)


class Seeker:
    def __init__(self, known: Knowledge, now: float) -> None:
        self._known = known
        self._timeout_s = known.settings.node_timeout
        self.since = self.due = now
        # What is known of the leader that the record names.
        self.heard_at = now
        self.refused = False
        self.claim: Record | None = None  # set when this node is to lead, with that record
        self.overrides = False
        self.company: dict[str, tuple[Peer, float]] = {}  # others who are seeking too
        self._ballot: _Ballot | None = None
        self._stand_at: float | None = None
        self._ask_at = now
        self._asked = 0
        self._store_seen_at: float | None = None
        self._highest_promise = 0
        self._promises = 0  # that this node has made since it lost its leader

    @property
    def reason(self) -> str:
        known, record = self._known, self._known.accepted
        failures = "; ".join(known.store_failures.values())
        if record is None or record.job.verdict or (failures and known.policy.store_decides):
            return failures or "looking for the job at the rendezvous endpoint"
        leader = f"the leader {record.leader.name} at {record.leader.address}"
        if known.policy.store_decides:
            return f"no word from {leader}"
        here = {known.me.name, *self.company}
        missing = [name for name in record.voters.names if name not in here]
        return (
            f"no word from {leader}, and no majority to elect another without "
            f"{', '.join(missing[:16]) or 'the former members'}. If they are down for good, "
            "`elasticctl force` on one node goes on without them"
        )

    def meet(self, message: Message, now: float) -> None:
        if len(self.company) < MAX_NODES:
            self.company[message.sender.name] = (message.sender, now)

    def new_leader(self, now: float) -> None:
        """The record names another leader now, who gets the full time to answer."""
        self.heard_at = self._ask_at = self.due = now
        self.refused = False
        self._ballot = self._stand_at = None

    def store_changed(self, reachable: bool, now: float) -> None:
        self.due = now
        if reachable and self._store_seen_at is None:
            self._store_seen_at = self._ask_at = now
        elif not reachable:
            self._store_seen_at = None

    def vote(self, canvass: Canvass, now: float) -> None:
        known = self._known
        mine = known.accepted.stamp if known.accepted else None
        granted = mine is not None and mine.lineage == canvass.accepted.lineage
        granted = granted and mine is not None and mine <= canvass.accepted
        if not granted or mine != canvass.accepted:
            known.send(canvass.sender.address, known.notice(led=False))
        granted = granted and canvass.epoch > known.promised
        if granted:
            self._stand_at = now + self._election_s() + self._turn_s()
            if canvass.binding:
                self._ballot = None
                self._promises += 1
                known.promise(canvass.epoch)
        vote = Vote(known.me, canvass.epoch, canvass.binding, granted, known.promised)
        known.send(canvass.sender.address, vote)

    def count(self, vote: Vote) -> None:
        ballot = self._ballot
        if ballot is None or (vote.epoch, vote.binding) != (ballot.epoch, ballot.binding):
            return
        if vote.granted:
            ballot.votes.add(vote.sender.name)
            self._tally(ballot)
        else:
            self._highest_promise = max(self._highest_promise, vote.promised)

    def force(self, voters: tuple[str, ...]) -> None:
        """Begins a new lineage, which owes nothing to the old majority."""
        known, record = self._known, self._known.accepted
        if record and not known.policy.store_decides:
            stamp = Stamp(next_lineage(record, known.me), 1, 1)
            electorate = Electorate(voters, known.me.name)
            self.claim = replace(
                record,
                stamp=stamp,
                leader=known.me,
                settings=known.settings,
                voters=electorate,
                former=None,
            )
            self.overrides = True

    def tick(self, now: float) -> None:
        known = self._known
        if now >= self._ask_at:
            self._ask_at = now + known.settings.beat_s
            self.company = {
                n: c for n, c in self.company.items() if now - c[1] < self._timeout_s / 2
            }
            self._ask(now)
        self.due = self._ask_at
        record = known.accepted
        if known.report.leaving and not (record and record.member(known.me)):
            return
        if record is None or (record.job.verdict and known.is_settled):
            self._found(now)
        elif known.policy.store_decides:
            self._take_over(record, now)
        else:
            self._stand(record, now)

    def _ask(self, now: float) -> None:
        known, record = self._known, self._known.accepted
        notices = [seen.notice for seen in known.sightings.values() if seen.notice]
        addresses = [notice.sender.address for notice in notices]
        addresses += [notice.record.leader.address for notice in notices if notice.record]
        if record and not (record.job.verdict and known.is_settled):
            addresses.append(record.leader.address)
            if not known.policy.store_decides:
                others = [member.peer.address for member in record.members]
                self._asked = (self._asked + _ASKED_AT_ONCE) % max(1, len(others))
                addresses += (others[self._asked :] + others)[:_ASKED_AT_ONCE]
                self._leave_word(record)
        beat = known.beat(now)
        for address in dict.fromkeys(addresses):
            known.send(address, beat)

    def _leave_word(self, record: Record) -> None:
        """So that a new host learns of the job, and the others learn where the host now is."""
        known = self._known
        for store, seen in list(known.sightings.items()):
            notice = seen.notice
            empty = notice is None and not seen.problem
            stale = notice and notice.record and notice.record.stamp == record.stamp
            if empty or (
                store == 0 and known.hosting and stale and notice and notice.sender != known.me
            ):
                known.swap(store, known.notice(led=False))

    def _found(self, now: float) -> None:
        known = self._known
        if self._store_seen_at is None or 0 not in known.sightings:
            return
        if any(seen.problem for seen in known.sightings.values()):
            return
        # A live record here is one that this node could not take: its settings are others.
        notices = [seen.notice for seen in known.sightings.values() if seen.notice]
        others = [n.record for n in notices if n.record and not n.record.job.verdict]
        wait_s = 2 * self._timeout_s if others else 0 if known.policy.store_decides else LISTEN_S
        entitled = known.hosting or (
            known.policy.store_decides and not (others and self._is_attended())
        )
        if entitled and self._has_come(self._store_seen_at + wait_s, now):
            before = max(
                filter(None, [known.accepted, known.predecessor, *others]),
                key=lambda r: r.stamp,
                default=None,
            )
            self.claim = found(known.me, known.settings, before)

    def _take_over(self, record: Record, now: float) -> None:
        known = self._known
        seen = known.sightings.get(0)
        if seen is None or seen.problem or self._store_seen_at is None:
            return
        stored = seen.notice and seen.notice.record
        if stored and not stored.settings.matches(known.settings):
            return
        is_member = known.me.name in record.voters.names
        succeeds_itself = record.leader.address == known.me.address
        has_gone = self.refused or succeeds_itself or record.is_vacant
        if not (has_gone and (is_member or succeeds_itself)):
            patience_s = self._timeout_s if is_member else 2 * self._timeout_s
            if self._is_attended() or not self._has_come(self.heard_at + patience_s, now):
                return
        if self._stand_at is None:
            self._stand_at = now + (0 if succeeds_itself else self._turn_s())
        if self._has_come(self._stand_at, now):
            self._lead(record, record.stamp.epoch + 1)

    def _stand(self, record: Record, now: float) -> None:
        known, size = self._known, self._known.settings.max_nodes
        # Votes go by name. One who has another's waits for the leader to refuse it.
        namesake = record.by_name.get(known.me.name)
        is_stranger = namesake and not namesake.lost and namesake.peer.address != known.me.address
        if is_stranger and not (self.refused or now > self.heard_at + self._timeout_s):
            return
        if self._stand_at is None:
            self._stand_at = now + self._turn_s()
        if not self._has_come(self._stand_at, now):
            return
        self._stand_at = now + self._election_s() + self._turn_s()
        electorates = record.electorates(known.is_settled)
        if any(known.me.name in voters.names for voters in electorates):
            self._canvass(record, max(known.promised, self._highest_promise) + 1, binding=False)
        here = sorted({known.me.name, *self.company})
        if self.claim or all(voters.is_quorum(here) for voters in electorates):
            return  # an override would only give the winner of the election a rival
        # With a full set of nodes here and no spares known, too few are left to train elsewhere.
        fixed = known.settings.min_nodes == size >= len(record.voters.names)
        in_turn_s = self._timeout_s + here.index(known.me.name) * known.settings.beat_s
        if fixed and len(here) >= size and now > max(self.since, self.heard_at) + in_turn_s:
            self.force(tuple(here))

    def _canvass(self, record: Record, epoch: int, binding: bool) -> None:
        known = self._known
        self._ballot = ballot = _Ballot(record.stamp, epoch, binding, {known.me.name})
        if binding:
            self._promises += 1
            known.promise(epoch)
        canvass = Canvass(known.me, record.stamp, epoch, binding)
        names = {name for voters in record.electorates(known.is_settled) for name in voters.names}
        peers = {m.peer.name: m.peer for m in record.members} | {
            n: c[0] for n, c in self.company.items()
        }
        for name, peer in peers.items():
            if name in names:
                known.send(peer.address, canvass)
        self._tally(ballot)

    def _tally(self, ballot: _Ballot) -> None:
        known, record = self._known, self._known.accepted
        if record is None or record.stamp != ballot.accepted:
            return
        if all(voters.is_quorum(ballot.votes) for voters in record.electorates(known.is_settled)):
            if ballot.binding:
                self._lead(record, ballot.epoch)
            elif ballot.epoch > known.promised:
                self._canvass(record, ballot.epoch, binding=True)

    def _lead(self, record: Record, epoch: int) -> None:
        """A leader's first record decides nothing. Committing it settles all earlier ones."""
        known = self._known
        stamp = Stamp(record.stamp.lineage, epoch, record.stamp.serial + 1)
        former = None if known.is_settled else record.former
        self.claim = replace(
            record, stamp=stamp, leader=known.me, settings=known.settings, former=former
        )

    def _is_attended(self) -> bool:
        seen = self._known.sightings[0]
        return bool(seen.notice and seen.attendant == seen.notice.sender.instance)

    def _election_s(self) -> float:
        """Returns the time for one election. It doubles after each, since votes wait for disks."""
        return min(
            self._known.settings.beat_s * 2.0 ** min(self._promises, 16), 2 * self._timeout_s
        )

    def _turn_s(self) -> float:
        record, name = self._known.accepted, self._known.me.name
        line = (
            [other for other in record.voters.names if other != record.leader.name]
            if record
            else []
        )
        return STAGGER_S * min(line.index(name) if name in line else len(line), 30)

    def _has_come(self, time: float, now: float) -> bool:
        if now < time:
            self.due = min(self.due, time)
        return now >= time
