"""The safety rules of the simulation. The checker sees every node, and shares no code with them."""


class Checker:
    def __init__(self):
        self.states = {}  # committed, by cluster id and index
        self.results = {}  # by run
        self.generations = {}  # each one's TCPStore address and size, and its machines by node rank
        self.last_started = {}  # by machine
        self.superseded_since = {}  # by generation

    def on_persist(self, machine, persistent_state):
        cluster = persistent_state.cluster_state
        if not persistent_state.committed:
            return
        key = (cluster.version.cluster_id, cluster.version.index)
        assert self.states.setdefault(key, cluster) == cluster, f"two states are committed as {key}"
        if result := cluster.job.result:
            assert self.results.setdefault(cluster.job.run_id, result) == result, "two results"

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
