"""More set-ups of the Trainer, each restored after every step."""

import pytest

from tests.e2e.jobs.huggingface_replay import check, check_on_ranks


@pytest.mark.parametrize(
    "setups",
    [
        ["workers", "persistent workers", "unseeded sampler", "by length"],
        ["fsdp2 with lora", "fsdp2 with a synced reference"],
        ["zero1 with lora", "zero2 with a synced reference", "zero3"],
    ],
    ids=["ddp", "fsdp2", "zero"],
)
def test_two_ranks_are_restored_exactly_after_every_step(tmp_path, setups):
    check_on_ranks(tmp_path, 2, *setups)


def test_precomputed_log_probabilities_are_restored_exactly(tmp_path):
    """It has one rank, because TRL cannot share its cache of a dataset that is only in memory."""
    check("precomputed reference", tmp_path)
