"""The safety rules. It sees everything, and shares no code with what it checks."""


class Checker:
    def __init__(self):
        self.records = {}  # committed, by lineage and serial
        self.verdicts = {}  # by run
        self.orders = {}  # by generation: the store and size, and who sits where
        self.last_started = {}  # by machine
        self.outdone_since = {}  # by generation

    def on_memory(self, machine, memory):
        record = memory.cluster_state
        if not memory.committed:
            return
        key = (record.version.cluster_id, record.version.index)
        assert self.records.setdefault(key, record) == record, f"two records are committed as {key}"
        if verdict := record.job.result:
            assert self.verdicts.setdefault(record.job.run_id, verdict) == verdict, "two verdicts"

    def on_start(self, machine, order):
        assert not (machine.workers and machine.workers.alive), "a node is in two generations"
        key = (order.run_id, order.generation)
        run, generation = self.last_started.get(machine, ("", 0))
        assert run != order.run_id or generation < order.generation, "a node went back a generation"
        self.last_started[machine] = key
        shape, seats = self.orders.setdefault(key, ((order.store_address, order.node_count), {}))
        assert shape == (order.store_address, order.node_count), f"two groups are generation {key}"
        assert seats.setdefault(order.node_rank, machine) is machine, "two nodes have one rank"
        assert not machine.node.consensus_state.quarantine, "a quarantined node trains"
        settings = machine.node.policy.settings
        low, high = settings.nnodes
        assert order.node_count in (settings.node_sizes or range(low, high + 1)), "an illegal size"

    def on_steps(self, world, training):
        """A superseded group may compute until it learns of that, but not for long."""
        by_age = sorted(training, key=lambda group: group[0].workers.order.generation)
        outdone = {}
        for group in by_age[:-1]:
            # An external store lets in nodes of which a cut-off group cannot know. Only the
            # checkpoint directory's fence stops that group.
            known = [m.node.consensus_state.committed_state.members_by_name for m in group]
            strangers = any(
                rival.name not in members or members[rival.name].lost_reason
                for members in known
                for rival in by_age[-1]
            )
            if not (world.store and strangers):
                key = group[0].workers.order.store_address
                outdone[key] = self.outdone_since.get(key, world.now)
                assert world.now - outdone[key] <= 3 * world.timeout_s, (
                    "two groups train side by side"
                )
        self.outdone_since = outdone
