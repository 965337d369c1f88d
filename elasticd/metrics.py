"""Prometheus metrics. Gauges are read off the status at each scrape, so the two agree."""

from collections.abc import Callable, Iterator
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, disable_created_metrics
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from elasticd.agent.core.record import JobState
from elasticd.journal import Entry

CAUSES = ("crash", "hang", "gpu_fault", "node_fault", "straggler", "node_lost")
NODE_STATES = ("active", "spare", "draining", "quarantined", "lost")
_RECOVERY_BUCKETS_S = (0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300, 1800)
_GAUGES = (
    ("generation", "job", "generation", "Number of the current generation."),
    ("world_size", "job", "world_size", "Ranks in the current generation."),
    ("step", "job", "step", "Newest step that a worker has finished."),
    ("memory_step", "checkpoint", "memory_step", "Step of the newest whole snapshot."),
    ("replica_step", "checkpoint", "replica_step", "Newest step that outlives any one node."),
    ("durable_step", "checkpoint", "durable_step", "Step of the newest checkpoint on disk."),
)


class Metrics(Collector):
    def __init__(self, status: Callable[[], dict[str, Any]], node: str) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self._status = status
        self._node = node
        self.registry = registry = CollectorRegistry()
        registry.register(self)
        self._incidents = Counter("elasticd_incidents", "Faults.", ["cause"], registry=registry)
        for cause in CAUSES:  # so that `increase()` sees the first one
            self._incidents.labels(cause)
        self._recovery = Histogram(
            "elasticd_recovery_seconds",
            "Time from a fault until the job is under way again.",
            buckets=_RECOVERY_BUCKETS_S,
            registry=registry,
        )
        self._saves = Counter("elasticd_checkpoints", "Checkpoints committed.", registry=registry)
        self._failed_saves = Counter(
            "elasticd_checkpoint_failures", "Checkpoints that were not written.", registry=registry
        )

    def note(self, entry: Entry) -> None:
        match entry:
            case {"type": "incident", "cause": cause} if cause in CAUSES:
                self._incidents.labels(cause).inc()
            case {"type": "recovered", "seconds": float(seconds)}:
                self._recovery.observe(seconds)
            case {"type": "checkpoint"}:
                self._saves.inc()
            case {"type": "checkpoint_failed"}:
                self._failed_saves.inc()

    def collect(self) -> Iterator[Metric]:
        status = self._status()
        for name, section, key, help in _GAUGES:
            # A value that is unknown has no sample.
            yield GaugeMetricFamily(f"elasticd_{name}", help, status[section][key])
        states = GaugeMetricFamily("elasticd_job_state", "1 for the job's state.", labels=["state"])
        for state in JobState:
            states.add_metric([state.value], state.value == status["job"]["state"])
        yield states
        nodes = GaugeMetricFamily("elasticd_nodes", "Nodes in each state.", labels=["state"])
        for name in NODE_STATES:
            nodes.add_metric([name], sum(node["state"] == name for node in status["nodes"]))
        yield nodes
        healthy = GaugeMetricFamily(
            "elasticd_gpu_healthy",
            "1 if a GPU of this node is ok, 0 if it is not.",
            labels=["uuid"],
        )
        own = next(node for node in status["nodes"] if node["name"] == self._node)
        for gpu in own["gpus"] or ():
            if gpu["health"] != "unknown":
                healthy.add_metric([gpu["uuid"]], gpu["health"] == "ok")
        yield healthy
