"""The settings that all nodes of a job must have in common."""

from typing import Any

from msgspec import Struct

ANY_COMMAND = ("any",)  # the digests of a job whose nodes may run different commands


class JobSettings(Struct, frozen=True):
    """What all nodes must agree on. Each field but the last is named after its flag."""

    nnodes: tuple[int, int] = (1, 1)
    node_sizes: tuple[int, ...] = ()  # the legal numbers of nodes; empty for any
    nproc_per_node: int = 1
    max_restarts: int | None = None
    node_timeout: float = 5.0
    rdzv_backend: str = "alone"
    # Of the script's name and its arguments. Two nodes run the same command if they share a
    # digest. Empty in a job of one node, and in what release 0.1.0 stored or sends.
    command_digests: tuple[str, ...] = ()

    @property
    def min_nodes(self) -> int:
        return min(self.node_sizes, default=self.nnodes[0])

    @property
    def max_nodes(self) -> int:
        return max(self.node_sizes, default=self.nnodes[1])

    @property
    def heartbeat_s(self) -> float:
        return min(1.0, self.node_timeout / 10)

    def ranks_of_node(self, seat: int) -> range:
        return range(seat * self.nproc_per_node, (seat + 1) * self.nproc_per_node)

    def size_for(self, nodes: int) -> int:
        """The largest legal size that so many nodes can fill, or 0."""
        if self.node_sizes:
            return max((size for size in self.node_sizes if size <= nodes), default=0)
        return min(nodes, self.max_nodes) if nodes >= self.min_nodes else 0

    def flag_values(self) -> dict[str, Any]:
        """Returns the values of the fields that stand for flags, by field name."""
        names = (name for name in self.__struct_fields__ if name != "command_digests")
        return {name: getattr(self, name) for name in names}

    def has_same_command(self, other: "JobSettings") -> bool:
        ours, theirs = self.command_digests, other.command_digests
        return not (ours and theirs) or not set(ours).isdisjoint(theirs)

    def matches(self, other: "JobSettings") -> bool:
        """Returns whether nodes with these two settings belong to one job."""
        return self == other or (
            self.flag_values() == other.flag_values() and self.has_same_command(other)
        )

    def describe_differences(self, job: "JobSettings") -> list[str]:
        """Describes each flag that has another value in the job."""

        def show(settings: JobSettings, name: str) -> str:
            value = getattr(settings, name)
            if isinstance(value, tuple):
                value = (":" if name == "nnodes" else ",").join(map(str, value))
            return "unset" if value in (None, "") else str(value)

        return [
            f"--{name.replace('_', '-')} is {show(self, name)} here, {show(job, name)} in the job"
            for name, value in self.flag_values().items()
            if value != getattr(job, name)
        ]
