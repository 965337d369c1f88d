import pytest

from elasticd.agent.snapshots import memory_budget

GIB = 1 << 30


@pytest.mark.parametrize(
    ("usable_gib", "buffers", "replicates"),
    [
        (1000, 4, True),
        (350, 3, True),
        (349, 3, False),
        (140, 2, False),
        (70, 1, False),
        (9, 0, False),
    ],
)
def test_70_gib_of_state_get_the_tiers_that_fit(usable_gib, buffers, replicates):
    budget = memory_budget.compute_budget(
        usable_gib * GIB, 70 * GIB // 8, 8, has_peers=True, keep=3
    )
    assert (budget.buffers_per_rank, budget.can_replicate) == (buffers, replicates)


@pytest.mark.parametrize(
    ("line", "subdirectory", "files", "cache"),
    [
        ("0::/job/step", "job", ("memory.max", "memory.current"), "inactive_file"),
        (
            "4:memory:/job/step",
            "memory/job",
            ("memory.limit_in_bytes", "memory.usage_in_bytes"),
            "total_inactive_file",
        ),
    ],
)
def test_an_ancestor_cgroup_limits_the_budget(tmp_path, line, subdirectory, files, cache):
    group = tmp_path / "fs" / "cgroup" / subdirectory
    (group / "step").mkdir(parents=True)
    (group / "step" / files[0]).write_text("max\n")
    for name, text in zip((*files, "memory.stat"), ("1000", "700", f"{cache} 300"), strict=True):
        (group / name).write_text(f"{text}\n")
    (tmp_path / "cgroup").write_text(f"{line}\n")
    assert memory_budget.free_bytes(tmp_path, tmp_path / "cgroup") == 500
