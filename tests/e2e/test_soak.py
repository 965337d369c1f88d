import random
from collections import Counter

import pytest

from tests.soak import faults, soak

pytestmark = pytest.mark.full


def test_a_short_soak(tmp_path):
    planned = [
        faults.gpu_fault,
        faults.killed_in_recovery,
        faults.lost_backend,
        faults.killed_agent,
    ]
    steps, tally = 160, Counter()
    # Slow steps keep the run from ending before its last fault.
    out_dir = soak.soak(
        tmp_path, "etcd", False, steps, planned, random.Random(0), tally, slow="all"
    )
    assert tally == {fault.__name__: 1 for fault in planned}
    undisturbed = soak.run_undisturbed(tmp_path / "plain", steps)
    soak.check_the_result(out_dir, undisturbed, is_elastic=False)
