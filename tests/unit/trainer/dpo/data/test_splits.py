"""The order of the samples."""

from elasticd.trainer.dpo.data.splits import SampleOrder
from elasticd.trainer.dpo.flags import parse_flags
from tests.dpo_runs import REQUIRED_FLAGS


def test_a_local_shuffle_keeps_each_row_in_its_block():
    order = SampleOrder(
        parse_flags([*REQUIRED_FLAGS, "--shuffle_data=False", "--local_shuffle_data"]), 1500, 10
    )
    first, second = ([order.sample_at(epoch * 1500 + n) for n in range(1500)] for epoch in (0, 1))
    for epoch in (first, second):
        assert (sorted(epoch[:1024]), sorted(epoch[1024:])) == (
            [*range(1024)],
            [*range(1024, 1500)],
        )
    assert sorted(first) != first != second
