"""The settings that all nodes of a job must have in common."""

from dataclasses import dataclass, fields


@dataclass(frozen=True)
class Settings:
    """What all nodes must agree on. Each is named after its flag."""

    nnodes: tuple[int, int] = (1, 1)
    node_sizes: tuple[int, ...] = ()  # the legal numbers of nodes; empty for any
    nproc_per_node: int = 1
    max_restarts: int | None = None
    node_timeout: float = 5.0
    rdzv_backend: str = "alone"

    @property
    def min_nodes(self) -> int:
        return min(self.node_sizes, default=self.nnodes[0])

    @property
    def max_nodes(self) -> int:
        return max(self.node_sizes, default=self.nnodes[1])

    @property
    def beat_s(self) -> float:
        return min(1.0, self.node_timeout / 10)

    def ranks_at(self, seat: int) -> range:
        return range(seat * self.nproc_per_node, (seat + 1) * self.nproc_per_node)

    def size_for(self, nodes: int) -> int:
        """The largest legal size that so many nodes can fill, or 0."""
        if self.node_sizes:
            return max((size for size in self.node_sizes if size <= nodes), default=0)
        return min(nodes, self.max_nodes) if nodes >= self.min_nodes else 0

    def clash(self, job: "Settings") -> str:
        def show(settings: Settings, name: str) -> str:
            value = getattr(settings, name)
            if isinstance(value, tuple):
                value = (":" if name == "nnodes" else ",").join(map(str, value))
            return "unset" if value in (None, "") else str(value)

        return "; ".join(
            f"--{name.replace('_', '-')} is {show(self, name)} here, {show(job, name)} in the job"
            for name in (one.name for one in fields(self))
            if getattr(self, name) != getattr(job, name)
        )
