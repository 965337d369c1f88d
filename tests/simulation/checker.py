"""The safety rules of the simulation. The checker sees every node, and shares no code with them."""


class Checker:
    def __init__(self):
        self.states = {}  # committed, by cluster id and index
        self.results = {}  # by run, then by cluster id
        self.generations = {}  # each one's TCPStore address and size, and its machines by node rank
        self.last_started = {}  # by machine
        self.superseded_since = {}  # by generation
        self.journals = JournalChecker()

    def on_persist(self, machine, persistent_state):
        cluster = persistent_state.cluster_state
        if not persistent_state.committed:
            return
        key = (cluster.version.cluster_id, cluster.version.index)
        if key not in self.states:
            self.journals.on_commit(cluster)
        assert self.states.setdefault(key, cluster) == cluster, f"two states are committed as {key}"
        if result := cluster.job.result:
            results = self.results.setdefault(cluster.job.run_id, {})
            assert results.setdefault(cluster.version.cluster_id, result) == result, "two results"
            # A forced quorum, which has a new cluster id, may not know that absent nodes stopped.
            assert len({r for r in results.values() if r.state != "stopped"}) <= 1, "two results"

    def on_start(self, machine, order):
        assert not (machine.workers and machine.workers.alive), "a node is in two generations"
        key = (order.run_id, order.generation)
        run, generation = self.last_started.get(machine, ("", 0))
        assert run != order.run_id or generation < order.generation, "a node went back a generation"
        self.last_started[machine] = key
        shape, node_ranks = self.generations.setdefault(
            key, ((order.store_address, order.node_count), {})
        )
        assert shape == (order.store_address, order.node_count), f"two groups are generation {key}"
        assert node_ranks.setdefault(order.node_rank, machine) is machine, "two nodes have one rank"
        assert not machine.node.consensus_state.quarantine, "a quarantined node trains"
        settings = machine.node.policy.settings
        low, high = settings.nnodes
        assert order.node_count in (settings.node_sizes or range(low, high + 1)), "an illegal size"

    def on_steps(self, world, training):
        """A superseded group may compute until it learns of that, but not for long."""
        by_age = sorted(training, key=lambda group: group[0].workers.order.generation)
        superseded = {}
        for group in by_age[:-1]:
            # An external backend admits nodes that a cut-off group cannot know of. Only the
            # checkpoint directory's fence stops that group.
            known = [m.node.consensus_state.committed_state.members_by_name for m in group]
            strangers = any(
                rival.name not in members or members[rival.name].lost_reason
                for members in known
                for rival in by_age[-1]
            )
            if not (world.backend and strangers):
                key = group[0].workers.order.store_address
                superseded[key] = self.superseded_since.get(key, world.now)
                assert world.now - superseded[key] <= 3 * world.timeout_s, (
                    "two groups train side by side"
                )
        self.superseded_since = superseded


class JournalChecker:
    """The rules for the job-wide events in the nodes' journals.

    After a forced quorum, both sides may have used a number. Only the rules that do not depend on
    the numbers then apply to that run.
    """

    def __init__(self):
        self.history_count = 32  # of the earlier events that a joining node must get
        self.is_tail_bounded = False  # a state cannot take all the events that members lack
        self.allows_gaps = True
        self.events = {}  # by run and number
        self.newest = {}  # the newest committed state, by run
        self.forced_runs = set()
        self.member_since = {}  # by run and agent instance: the last event when it was admitted
        self.joined_at = {}  # the same for a machine's first agent

    def on_commit(self, cluster):
        run = cluster.job.run_id
        newest = self.newest.setdefault(run, cluster)
        if newest.version.cluster_id != cluster.version.cluster_id:
            self.forced_runs.add(run)
        elif newest.version.index <= cluster.version.index:
            assert newest.last_event <= cluster.last_event, "a committed event was taken back"
            self.newest[run], before = cluster, self.member_since.get(run, {})
            peers = [member.peer for member in cluster.members if not member.lost_reason]
            self.member_since[run] = {
                peer.instance: before.get(peer.instance, cluster.last_event) for peer in peers
            }
            for peer in peers:
                self.joined_at.setdefault((run, peer.address), cluster.last_event)

    def on_event(self, machine, event):
        """Must be called before the event is added to the machine's journal."""
        run, number = split_id(event)
        cluster = machine.node.consensus_state.committed_state
        content = (event.time, event.type, event.generation, event.details)
        earlier = (split_id(other) for other in reversed(machine.journal) if other.id)
        previous = next((other for other_run, other in earlier if other_run == run), 0)
        if number <= previous or run in self.forced_runs:
            written = [(other.id, other.time) for other in machine.journal]
            assert (event.id, event.time) not in written, f"{machine.name} writes {event.id} twice"
        assert number <= cluster.last_event, f"event {event.id} is written before its commit"
        self.on_commit(cluster)
        if run in self.forced_runs:
            return
        first = number
        if event.type == "events_missed":
            first = event.details["first"]
            self._check_reported_gap(machine, run, number)
        else:
            assert self.events.setdefault((run, number), content) == content, (
                f"two journals differ in event {event.id}"
            )
        # Only the events from before the machine joined may be left out without a report.
        optional = self.joined_at.get((run, machine.address), cluster.last_event)
        if previous:
            assert first > previous, f"{machine.name} writes event {event.id} out of order"
            optional = max(optional, previous)
        else:
            optional = max(optional, cluster.last_event - self.history_count)
        assert first <= optional + 1, f"{machine.name} has an unreported gap before {event.id}"

    def on_end(self, machines):
        """Checks the journals of the nodes that have finished the job together."""
        for machine in machines:
            cluster = machine.unsynced.cluster_state
            last_id = next(event.id for event in reversed(machine.journal) if event.id)
            assert last_id == f"{cluster.job.run_id}/{cluster.last_event}", (
                f"the journal of {machine.name} ends with {last_id}, before the job's last event"
            )

    def _check_reported_gap(self, machine, run, last):
        """An agent misses nothing while it is a member, unless it exits and cannot ask anybody."""
        node = machine.node
        is_replaced = machine.world.machines.get(machine.name) is not machine  # but still running
        assert self.allows_gaps or is_replaced, (
            f"{machine.name} misses event {last} although nothing has failed"
        )
        since = self.member_since[run].get(node.policy.me.instance, last)
        is_exiting = node.result or node.consensus_state.committed_state.job.result
        assert last <= since or is_exiting or self.is_tail_bounded, (
            f"{machine.name} misses event {last}, although it has been a member since {since}"
        )


def split_id(event):
    run, _, number = event.id.partition("/")
    return run, int(number)
