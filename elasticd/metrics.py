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
from elasticd.agent.core.faults import REMEDIES
from elasticd.agent.core.record import JobState
from elasticd.agent.engine import Engine
from elasticd.agent.offload import unix_time
from elasticd.journal import Entry
from elasticd.text import printable

log = logging.getLogger(__name__)

Status = dict[str, Any]

CAUSES = ("crash", "hang", "gpu_fault", "node_fault", "straggler", "node_lost")
NODE_STATES = ("active", "spare", "draining", "quarantined", "lost")
_TIERS = ("memory", "peer", "disk")
_RECOVERY_BUCKETS_S = (0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300, 1800)
_FROM_STATUS = (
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
_OF_A_GPU = (
    ("temperature_celsius", "celsius", 1, "Its temperature."),
    ("clock_hertz", "sm_mhz", 1e6, "Its SM clock."),
    ("power_watts", "watts", 1, "Its power draw."),
    ("utilization_ratio", "utilization", 1, "Share of the time in which a kernel ran."),
    ("memory_used_bytes", "memory_used", 1, "Its memory in use."),
    ("memory_total_bytes", "memory_total", 1, "Its memory."),
    ("ecc_corrected_errors", "ecc_corrected", 1, "Since the driver was loaded."),
    ("ecc_uncorrected_errors", "ecc_uncorrected", 1, "Since the driver was loaded."),
)
_OF_THE_HOST = (
    ("memory_available_bytes", "Memory that can be had without swapping."),
    ("memory_total_bytes", "The host's memory."),
    ("disk_free_bytes", "Free space under the state directory."),
)


class Metrics(Collector):
    def __init__(self, engine: Callable[[], Engine], status: Callable[[], Status]) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self._engine = engine
        self._status = status
        self._failed: set[str] = set()
        self.registry = registry = CollectorRegistry()
        registry.register(self)
        ProcessCollector(namespace="elasticd", registry=registry)

        def counter(name: str, help: str, label: str = "", values: Iterable[str] = ()) -> Counter:
            made = Counter(f"elasticd_{name}", help, [label] if label else [], registry=registry)
            for value in values:  # so that `increase()` sees the first one
                made.labels(value)
            return made

        self._incidents = counter("incidents", "Faults in the job.", "cause", CAUSES)
        self._blamed = counter("node_incidents", "Faults blamed on this node.", "cause", CAUSES)
        self._findings = counter("findings", "This node's findings without an incident.", "kind")
        self._restores = counter("restores", "Restores, by the farthest tier read.", "tier", _TIERS)
        self._saves = counter("checkpoints", "Checkpoints committed.")
        self._failed_saves = counter("checkpoint_failures", "Checkpoints that were not written.")
        self._recovery = Histogram(
            "elasticd_recovery_seconds",
            "Time from a fault until the job is under way again.",
            buckets=_RECOVERY_BUCKETS_S,
            registry=registry,
        )

    def note(self, entry: Entry) -> None:
        is_mine = "node" in entry and entry["node"] == self._engine().spec.cluster.node_name
        match entry:
            case {"type": "incident", "cause": cause} if cause in CAUSES:
                self._incidents.labels(cause).inc()
                self._blamed.labels(cause).inc(is_mine)
            case {"type": "finding", "kind": kind} if is_mine:
                self._findings.labels(kind if kind in REMEDIES else "other").inc()
            case {"type": "recovered", "seconds": float(seconds)}:
                self._recovery.observe(seconds)
            case {"type": "restored", "tier": tier} if tier in _TIERS:
                self._restores.labels(tier).inc()
            case {"type": "checkpoint"}:
                self._saves.inc()
            case {"type": "checkpoint_failed"}:
                self._failed_saves.inc()

    def collect(self) -> Iterator[Metric]:
        engine, status, outcomes = self._engine(), self._status(), {}
        for group in (_job, _rendezvous, _workers, _gpus, _host):
            name = group.__name__[1:]
            try:
                yield from list(group(engine, status))
                outcomes[name] = True
            except Exception:
                outcomes[name] = False
                if name not in self._failed:
                    self._failed.add(name)
                    log.exception("the metrics of the %s are missing", name)
        yield _each("collector_success", "1 if a group was read.", "collector", outcomes.items())


def _job(engine: Engine, status: Status) -> Iterator[Metric]:
    job = status["job"]
    names = {"job_name": job["name"], "node": status["daemon"]["node"], "version": __version__}
    info = GaugeMetricFamily("elasticd_info", "Always 1.", labels=list(names))
    info.add_metric([printable(value)[:255] for value in names.values()], 1)
    yield info
    for name, section, key, help in _FROM_STATUS:
        yield _one(name, help, status[section][key])
    states = ((state.value, state.value == job["state"]) for state in JobState)
    yield _each("job_state", "1 for the job's state.", "state", states)
    yield _one("job_configured", "0 if there is only the node to watch.", job["name"] != "")
    yield _one("hang_suspected", "1 while a hang is suspected.", bool(job["suspect"]))
    problem = status["checkpoint"]["problem"]
    yield _one("checkpoint_failing", "1 while saves fail.", bool(problem))
    spent = (status["time"] or {}).get("seconds", {})
    help = "The job's time. A fault can move the last few seconds to another category."
    yield _each("spent_seconds", help, "category", spent.items())
    problem = status["daemon"]["config_problem"]
    yield _one("config_ok", "0 if the last reload was refused.", not problem)


def _rendezvous(engine: Engine, status: Status) -> Iterator[Metric]:
    node, nodes, me = engine.node, status["nodes"], status["daemon"]["node"]
    counts = ((state, sum(one["state"] == state for one in nodes)) for state in NODE_STATES)
    yield _each("nodes", "Nodes in each state.", "state", counts)
    own = next(one["state"] for one in nodes if one["name"] == me)
    yield _each("node_state", "1 for this node's.", "state", ((s, s == own) for s in NODE_STATES))
    trouble = node.membership.trouble(unix_time())
    yield _one("rendezvous_up", "1 if this node has a leader that can commit.", trouble is None)
    yield _one("rendezvous_leader", "1 on the leader.", status["job"]["leader"] == me)
    epoch = node.record.stamp.epoch if node.record else None
    yield _one("rendezvous_epoch", "Rises with each new leader.", epoch)


def _workers(engine: Engine, status: Status) -> Iterator[Metric]:
    vitals, count = engine.node.known.vitals(unix_time()), engine.spec.workers
    own = engine.inquiry.describe()
    states = {worker["rank"]: worker["state"] for worker in own["workers"]}
    running = [rank for rank, state in states.items() if state == "running"]
    quiet = {one.rank: one.quiet_s for one in vitals.quiet}
    paces = {pace.rank: pace.outside for pace in reversed(vitals.paces) if pace.rank in running}
    for name, help, by_rank in (
        ("worker_up", "1 if its process runs.", {rank: rank in running for rank in states}),
        ("worker_rank", "Its rank in the job.", {rank: rank for rank in running}),
        ("worker_quiet_seconds", "Since its last progress.", {r: quiet.get(r, 0) for r in running}),
        ("worker_busy_ratio", "Share of time outside collectives: highest for a straggler.", paces),
    ):
        yield _each(name, help, "local_rank", ((str(r % count), v) for r, v in by_rank.items()))
    yield _one("warm_restart", "1 if the next restart would be warm.", own["restart"]["warm"])
    yield _one("snapshot_bytes", "This node's memory for snapshots.", own["snapshot_bytes"])


def _gpus(engine: Engine, status: Status) -> Iterator[Metric]:
    known = [gpu for gpu in engine.inquiry.describe()["gpus"] or () if gpu["health"] != "unknown"]
    healthy = ((gpu["uuid"], gpu["health"] == "ok") for gpu in known)
    yield _each("gpu_healthy", "1 if a GPU of this node is ok, 0 if it is not.", "uuid", healthy)
    for name, field, unit, help in _OF_A_GPU:
        values = ((reading.uuid, getattr(reading, field)) for reading in engine.monitor.readings)
        yield _each(f"gpu_{name}", help, "uuid", ((u, v and v * unit) for u, v in values))


def _host(engine: Engine, status: Status) -> Iterator[Metric]:
    for name, help in _OF_THE_HOST:
        yield _one(f"host_{name}", help, engine.monitor.host_figures.get(name))
    yield _one(
        "host_findings", "What is wrong with it now.", len(engine.inquiry.describe()["findings"])
    )


def _one(name: str, help: str, value: float | None) -> Metric:
    """A value that is unknown has no sample."""
    return GaugeMetricFamily(f"elasticd_{name}", help, value)


def _each(name: str, help: str, label: str, values: Iterable[tuple[str, float | None]]) -> Metric:
    family = GaugeMetricFamily(f"elasticd_{name}", help, labels=[label])
    for key, value in values:
        if value is not None:
            family.add_metric([printable(key)], value)
    return family
