"""Prometheus metrics. Gauges are read off the status at each scrape, so the two agree.

Labels come from fixed lists, or name this node's own GPUs and local ranks. Each group of gauges
fails alone, and says so.
"""

import logging
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, disable_created_metrics
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.process_collector import ProcessCollector
from prometheus_client.registry import Collector

from elasticd import __version__
from elasticd.agent.aio import unix_time
from elasticd.agent.core.model.faults import DEFAULT_ACTIONS
from elasticd.agent.core.model.job import JobState
from elasticd.agent.elastic_agent import ElasticAgent
from elasticd.state.journal import JournalEntry
from elasticd.text import escape_controls

log = logging.getLogger(__name__)

Status = dict[str, Any]

INCIDENT_CAUSES = ("crash", "hang", "gpu_fault", "node_fault", "straggler", "node_lost")
NODE_STATES = ("active", "spare", "draining", "quarantined", "lost")
_TIERS = ("memory", "peer", "disk")
_RECOVERY_BUCKETS_S = (0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300, 1800)
_STATUS_GAUGES = (
    ("generation", "job", "generation", "Number of the current generation."),
    ("world_size", "job", "world_size", "Ranks in the current generation."),
    ("step", "job", "step", "Newest step that a worker has finished."),
    ("step_duration_seconds", "job", "step_seconds", "Mean time of the last 16 steps."),
    ("goodput_ratio", "job", "goodput", "Share of the unpaused time spent on new steps."),
    ("memory_step", "checkpoint", "memory_step", "Step of the newest whole snapshot."),
    ("replica_step", "checkpoint", "replica_step", "Newest step that outlives any one node."),
    ("durable_step", "checkpoint", "durable_step", "Step of the newest checkpoint on disk."),
    ("durable_timestamp_seconds", "checkpoint", "saved_at", "When that was saved."),
    ("unsaved_steps", "checkpoint", "unsaved_steps", "Steps that are not on disk."),
    ("unsaved_seconds", "checkpoint", "unsaved_seconds", "Time to do those steps again."),
)
_GPU_GAUGES = (
    ("temperature_celsius", "celsius", 1, "Its temperature."),
    ("clock_hertz", "sm_mhz", 1e6, "Its SM clock."),
    ("power_watts", "watts", 1, "Its power draw."),
    ("utilization_ratio", "utilization", 1, "Share of the time in which a kernel ran."),
    ("memory_used_bytes", "memory_used", 1, "Its memory in use."),
    ("memory_total_bytes", "memory_total", 1, "Its memory."),
    ("ecc_corrected_errors", "ecc_corrected", 1, "Since the driver was loaded."),
    ("ecc_uncorrected_errors", "ecc_uncorrected", 1, "Since the driver was loaded."),
)
_HOST_GAUGES = (
    ("memory_available_bytes", "Memory that can be had without swapping."),
    ("memory_total_bytes", "The host's memory."),
    ("disk_free_bytes", "Free space under the state directory."),
)


class MetricsCollector(Collector):
    def __init__(self, engine: Callable[[], ElasticAgent], status: Callable[[], Status]) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self._get_agent = engine
        self._get_status = status
        self._failed_groups: set[str] = set()
        self.registry = registry = CollectorRegistry()
        registry.register(self)
        ProcessCollector(namespace="elasticd", registry=registry)

        def counter(name: str, help: str, label: str = "", values: Iterable[str] = ()) -> Counter:
            made = Counter(f"elasticd_{name}", help, [label] if label else [], registry=registry)
            for value in values:  # so that `increase()` sees the first one
                made.labels(value)
            return made

        self._incidents = counter("incidents", "Faults in the job.", "cause", INCIDENT_CAUSES)
        self._node_incidents = counter(
            "node_incidents", "Faults blamed on this node.", "cause", INCIDENT_CAUSES
        )
        self._findings = counter("findings", "This node's findings without an incident.", "kind")
        self._restores = counter("restores", "Restores, by the farthest tier read.", "tier", _TIERS)
        self._saves = counter("checkpoints", "Checkpoints committed.")
        self._failed_saves = counter("checkpoint_failures", "Checkpoints that were not written.")
        self._recovery_seconds = Histogram(
            "elasticd_recovery_seconds",
            "Time from a fault until the job is under way again.",
            buckets=_RECOVERY_BUCKETS_S,
            registry=registry,
        )

    def count_event(self, entry: JournalEntry) -> None:
        is_mine = "node" in entry and entry["node"] == self._get_agent().spec.rendezvous.node_name
        match entry:
            case {"type": "incident", "cause": cause} if cause in INCIDENT_CAUSES:
                self._incidents.labels(cause).inc()
                self._node_incidents.labels(cause).inc(is_mine)
            case {"type": "finding", "kind": kind} if is_mine:
                self._findings.labels(kind if kind in DEFAULT_ACTIONS else "other").inc()
            case {"type": "recovered", "seconds": float(seconds)}:
                self._recovery_seconds.observe(seconds)
            case {"type": "restored", "tier": tier} if tier in _TIERS:
                self._restores.labels(tier).inc()
            case {"type": "checkpoint"}:
                self._saves.inc()
            case {"type": "checkpoint_failed"}:
                self._failed_saves.inc()

    def collect(self) -> Iterator[Metric]:
        engine, status, outcomes = self._get_agent(), self._get_status(), {}
        for group in (_job, _rendezvous, _workers, _gpus, _host):
            name = group.__name__[1:]
            try:
                yield from list(group(engine, status))
                outcomes[name] = True
            except Exception:
                outcomes[name] = False
                if name not in self._failed_groups:
                    self._failed_groups.add(name)
                    log.exception("the metrics of the %s are missing", name)
        yield _labeled_gauge(
            "collector_success", "1 if a group was read.", "collector", outcomes.items()
        )


def _job(engine: ElasticAgent, status: Status) -> Iterator[Metric]:
    job = status["job"]
    names = {"job_name": job["name"], "node": status["daemon"]["node"], "version": __version__}
    info = GaugeMetricFamily("elasticd_info", "Always 1.", labels=list(names))
    info.add_metric([escape_controls(value)[:255] for value in names.values()], 1)
    yield info
    for name, section, key, help in _STATUS_GAUGES:
        yield _gauge(name, help, status[section][key])
    states = ((state.value, state.value == job["state"]) for state in JobState)
    yield _labeled_gauge("job_state", "1 for the job's state.", "state", states)
    yield _gauge("job_configured", "0 if there is only the node to watch.", job["name"] != "")
    yield _gauge("hang_suspected", "1 while a hang is suspected.", bool(job["suspect"]))
    problem = status["checkpoint"]["problem"]
    yield _gauge("checkpoint_failing", "1 while saves fail.", bool(problem))
    spent = (status["time"] or {}).get("seconds", {})
    help = "The job's time. A fault can move the last few seconds to another category."
    yield _labeled_gauge("spent_seconds", help, "category", spent.items())
    problem = status["daemon"]["config_problem"]
    yield _gauge("config_ok", "0 if the last reload was refused.", not problem)


def _rendezvous(engine: ElasticAgent, status: Status) -> Iterator[Metric]:
    node, nodes, me = engine.node, status["nodes"], status["daemon"]["node"]
    counts = ((state, sum(one["state"] == state for one in nodes)) for state in NODE_STATES)
    yield _labeled_gauge("nodes", "Nodes in each state.", "state", counts)
    own = next(one["state"] for one in nodes if one["name"] == me)
    yield _labeled_gauge(
        "node_state", "1 for this node's.", "state", ((s, s == own) for s in NODE_STATES)
    )
    trouble = node.consensus.commit_problem(unix_time())
    yield _gauge("rendezvous_up", "1 if this node has a leader that can commit.", trouble is None)
    yield _gauge("rendezvous_leader", "1 on the leader.", status["job"]["leader"] == me)
    epoch = node.cluster_state.version.term if node.cluster_state else None
    yield _gauge("rendezvous_epoch", "Rises with each new leader.", epoch)


def _workers(engine: ElasticAgent, status: Status) -> Iterator[Metric]:
    vitals, count = (
        engine.node.consensus_state.get_telemetry(unix_time()),
        engine.spec.local_world_size,
    )
    own = engine.queries.describe_node()
    states = {worker["rank"]: worker["state"] for worker in own["workers"]}
    running = [rank for rank, state in states.items() if state == "running"]
    quiet = {one.rank: one.since_progress_s for one in vitals.stalled_ranks}
    paces = {pace.rank: pace.share for pace in reversed(vitals.busy_shares) if pace.rank in running}
    for name, help, by_rank in (
        ("worker_up", "1 if its process runs.", {rank: rank in running for rank in states}),
        ("worker_rank", "Its rank in the job.", {rank: rank for rank in running}),
        ("worker_quiet_seconds", "Since its last progress.", {r: quiet.get(r, 0) for r in running}),
        ("worker_busy_ratio", "Share of time outside collectives: highest for a straggler.", paces),
    ):
        yield _labeled_gauge(
            name, help, "local_rank", ((str(r % count), v) for r, v in by_rank.items())
        )
    yield _gauge("warm_restart", "1 if the next restart would be warm.", own["restart"]["warm"])
    yield _gauge("snapshot_bytes", "This node's memory for snapshots.", own["snapshot_bytes"])


def _gpus(engine: ElasticAgent, status: Status) -> Iterator[Metric]:
    known = [
        gpu for gpu in engine.queries.describe_node()["gpus"] or () if gpu["health"] != "unknown"
    ]
    healthy = ((gpu["uuid"], gpu["health"] == "ok") for gpu in known)
    yield _labeled_gauge(
        "gpu_healthy", "1 if a GPU of this node is ok, 0 if it is not.", "uuid", healthy
    )
    for name, field, unit, help in _GPU_GAUGES:
        values = (
            (reading.uuid, getattr(reading, field))
            for reading in engine.health_monitor.gpu_readings
        )
        yield _labeled_gauge(f"gpu_{name}", help, "uuid", ((u, v and v * unit) for u, v in values))


def _host(engine: ElasticAgent, status: Status) -> Iterator[Metric]:
    for name, help in _HOST_GAUGES:
        yield _gauge(f"host_{name}", help, engine.health_monitor.host_metrics.get(name))
    yield _gauge(
        "host_findings",
        "What is wrong with it now.",
        len(engine.queries.describe_node()["findings"]),
    )


def _gauge(name: str, help: str, value: float | None) -> Metric:
    """A value that is unknown has no sample."""
    return GaugeMetricFamily(f"elasticd_{name}", help, value)


def _labeled_gauge(
    name: str, help: str, label: str, values: Iterable[tuple[str, float | None]]
) -> Metric:
    family = GaugeMetricFamily(f"elasticd_{name}", help, labels=[label])
    for key, value in values:
        if value is not None:
            family.add_metric([escape_controls(key)], value)
    return family
