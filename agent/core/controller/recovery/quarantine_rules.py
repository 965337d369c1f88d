"""When nodes and machines are quarantined and released.

A node without a failure domain is a machine of its own, and its member holds its quarantine. With
a failure domain, the `MachineRecord` holds the quarantine too, and every agent that joins from that
machine gets a copy. Nodes that already run there have other GPUs and their own health checks. They
are taken out only if the evidence is against the whole machine.

A soft quarantine never leaves too few nodes.
"""

from typing import NamedTuple

from elasticd.agent.core.controller.proposal import Proposal
from elasticd.agent.core.messages import CommandRequest
from elasticd.agent.core.model import replace
from elasticd.agent.core.model.cluster_state import ClusterMember, Peer
from elasticd.agent.core.model.faults import Quarantine, strictness

MAX_NODE_FAILURES = 3
_FAILURE_WINDOW_S = 24 * 3600.0
_MAX_FAULTY_RANKS = 16
_MAX_REASON_CHARS = 1000


class MachineQuarantine(NamedTuple):
    """One quarantine, of which any number of nodes on the machine may have a copy."""

    machine: str
    quarantine: Quarantine


def list_quarantines(proposal: Proposal, members: list[ClusterMember]) -> list[MachineQuarantine]:
    """Returns the quarantines of these members and of all machine records, each once."""
    found = [MachineQuarantine(m.peer.machine, m.quarantine) for m in members if m.quarantine]
    records = proposal.machines.values()
    found += [MachineQuarantine(r.name, r.quarantine) for r in records if r.quarantine]
    return list(dict.fromkeys(found))


def usable_members(proposal: Proposal) -> list[ClusterMember]:
    nodes = proposal.reporting_nodes()
    return [
        node.member for node in nodes if not (node.member.quarantine or node.report.leave_reason)
    ]


def size_without_one_node(proposal: Proposal) -> int:
    """Returns how many nodes the job would have with one fewer, or 0 if it could not run."""
    return proposal.size_for(len(usable_members(proposal)) - 1)


def try_quarantine(
    proposal: Proposal, name: str, quarantine: Quarantine, whole_machine: bool = False
) -> bool:
    """Returns True if the node was quarantined. Only a soft quarantine can be declined.

    With `whole_machine`, the other nodes on its machine are quarantined with it.
    """
    peer = proposal.members[name].peer
    if quarantine.soft and proposal.members[name].quarantine:
        return False
    if quarantine.rank is not None:
        _release_if_fault_has_moved(proposal, quarantine.rank)
        if quarantine.rank in proposal.job.history.faulty_ranks:
            return False
    usable = usable_members(proposal)
    neighbors = [m for m in usable if m.peer.machine == peer.machine and m.peer != peer]
    others = neighbors if whole_machine else []
    if quarantine.soft and not proposal.size_for(len(usable) - 1 - len(others)):
        return False
    quarantine = quarantine_machine_of(proposal, peer, quarantine)
    proposal.set_member(replace(proposal.members[name], quarantine=quarantine, failure_times=()))
    for member in others:
        _extend_to_member(proposal, member, quarantine)
    return True


def quarantine_machine_of(proposal: Proposal, peer: Peer, quarantine: Quarantine) -> Quarantine:
    """Keeps new agents off the node's failure domain. Returns the quarantine for the node."""
    if peer.failure_domain is None:
        return quarantine
    reason = quarantine.reason[:_MAX_REASON_CHARS]
    quarantine = replace(quarantine, reason=reason, machine=peer.machine, node=peer.name)
    record = proposal.machine_record(peer.machine)
    if strictness(quarantine) > strictness(record.quarantine):
        proposal.set_machine(replace(record, quarantine=quarantine, failure_times=()))
    return quarantine


def on_node_unable_to_run(proposal: Proposal, peer: Peer, reason: str) -> None:
    """Keeps a replacement off the machine for a while, since stuck processes may hold its GPUs."""
    quarantine_machine_of(proposal, peer, Quarantine(reason, soft=True, probation=True))


def check_new_agent(proposal: Proposal, name: str) -> None:
    """Gives an agent that has just joined its machine's quarantine, or the machine the agent's."""
    member = proposal.members[name]
    record = proposal.machine_record(member.peer.machine)
    if record.quarantine and strictness(record.quarantine) >= strictness(member.quarantine):
        _extend_to_member(proposal, member, record.quarantine)
    elif member.quarantine and record.was_released:
        proposal.set_member(replace(member, quarantine=None))
    elif member.quarantine:
        quarantine = quarantine_machine_of(proposal, member.peer, member.quarantine)
        proposal.set_member(replace(member, quarantine=quarantine))


def apply_command(proposal: Proposal, request: CommandRequest) -> None:
    """Carries out `elasticctl quarantine` or `release`."""
    member = proposal.members.get(request.node)
    quarantine = Quarantine(request.reason[:_MAX_REASON_CHARS])
    if request.command == "release":
        release(proposal, request.machine or request.node, "an operator requested it")
    elif request.machine:
        _quarantine_whole_machine(proposal, request.machine, quarantine)
    elif member and member.quarantine != quarantine:
        try_quarantine(proposal, request.node, quarantine)
        proposal.log_event(
            {"type": "quarantined", "node": request.node, "reason": quarantine.reason}
        )


def release(proposal: Proposal, name: str, reason: str) -> None:
    """Ends all quarantines of the machine with this name, or of the node's machine."""
    member = proposal.members.get(name)
    machine = member.peer.machine if member and name not in proposal.machines else name
    for held in list_quarantines(proposal, list(proposal.members.values())):
        if held.machine == machine:
            lift(proposal, held, reason)


def lift(proposal: Proposal, held: MachineQuarantine, reason: str) -> None:
    """Ends one quarantine, for its machine and for each node that has a copy."""
    members = _members_on(proposal, held.machine)
    holders = [member for member in members if member.quarantine == held.quarantine]
    for member in holders:
        proposal.set_member(replace(member, quarantine=None))
        proposal.log_event({"type": "released", "node": member.peer.name, "reason": reason})
    record = proposal.machine_record(held.machine)
    if record.quarantine != held.quarantine:
        return
    remaining = [member.quarantine for member in members if member not in holders]
    strictest = max(remaining, key=strictness, default=None)
    proposal.set_machine(replace(record, quarantine=strictest, was_released=True))
    if not holders:
        proposal.log_event(
            {"type": "released", "node": None, "machine": held.machine, "reason": reason}
        )


def count_failure(proposal: Proposal, name: str) -> bool:
    """Counts a failure against a node and its machine. Returns True if either has too many."""
    member = proposal.members[name]
    failure_times = _with_failure(member.failure_times, proposal.now)
    proposal.set_member(replace(member, failure_times=failure_times))
    if member.peer.failure_domain:
        record = proposal.machine_record(member.peer.machine)
        machine_times = _with_failure(record.failure_times, proposal.now)
        proposal.set_machine(replace(record, failure_times=machine_times))
        failure_times = max(failure_times, machine_times, key=len)
    return len(failure_times) >= MAX_NODE_FAILURES


def try_quarantine_for_failures(proposal: Proposal, name: str, quarantine: Quarantine) -> bool:
    """Takes out the node if all the failures were its own, and otherwise its whole machine."""
    is_spread = len(proposal.members[name].failure_times) < MAX_NODE_FAILURES
    return try_quarantine(proposal, name, quarantine, whole_machine=is_spread)


def count_blamed_machines(proposal: Proposal) -> int:
    blamed = {member.peer.machine for member in proposal.members.values() if member.failure_times}
    return len(blamed | {name for name, m in proposal.machines.items() if m.failure_times})


def release_if_needed(proposal: Proposal) -> None:
    """Lifts as many soft quarantines as the job needs to start, if that is enough."""
    members = proposal.present_members
    soft = [(m.peer, m.quarantine) for m in members if m.quarantine and m.quarantine.soft]
    missing_count = proposal.settings.min_nodes - sum(not member.quarantine for member in members)
    if 0 < missing_count <= len(soft):
        for peer, quarantine in soft[:missing_count]:
            held = MachineQuarantine(peer.machine, quarantine)
            lift(proposal, held, "the job cannot go on without it")


def _quarantine_whole_machine(proposal: Proposal, machine: str, quarantine: Quarantine) -> None:
    quarantine = replace(quarantine, machine=machine)
    record = proposal.machine_record(machine)
    proposal.set_machine(replace(record, quarantine=quarantine, failure_times=()))
    members = _members_on(proposal, machine)
    for member in members:
        _extend_to_member(proposal, member, quarantine)
    if not members:
        proposal.log_event(
            {"type": "quarantined", "node": None, "machine": machine, "reason": quarantine.reason}
        )


def _extend_to_member(proposal: Proposal, member: ClusterMember, quarantine: Quarantine) -> None:
    proposal.set_member(replace(member, quarantine=quarantine, failure_times=()))
    name = member.peer.name
    proposal.log_event({"type": "quarantined", "node": name, "reason": quarantine.reason})


def _members_on(proposal: Proposal, machine: str) -> list[ClusterMember]:
    return [member for member in proposal.members.values() if member.peer.machine == machine]


def _with_failure(failure_times: tuple[float, ...], now: float) -> tuple[float, ...]:
    recent = [at for at in failure_times if now - at < _FAILURE_WINDOW_S]
    return (*recent, round(now))[-MAX_NODE_FAILURES:]


def _release_if_fault_has_moved(proposal: Proposal, rank: int) -> None:
    """Ends a quarantine that was for this rank's fault, and remembers the rank.

    A fault that follows a rank to another node lies in the code or the data.
    """
    for held in list_quarantines(proposal, list(proposal.members.values())):
        if held.quarantine.rank == rank:
            lift(proposal, held, f"the fault has followed rank {rank} to another node")
            history = proposal.job.history
            faulty_ranks = (*history.faulty_ranks[-_MAX_FAULTY_RANKS:], rank)
            proposal.update_job(history=replace(history, faulty_ranks=faulty_ranks))
