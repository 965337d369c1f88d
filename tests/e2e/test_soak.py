import random
from collections import Counter

from tests.soak import faults, soak


def test_a_short_soak(tmp_path):
    coming = [faults.gpu_fault, faults.killed_in_recovery, faults.lost_store, faults.killed_agent]
    steps, tally = 160, Counter()
    out_dir = soak.soak(tmp_path, "etcd", False, steps, coming, random.Random(0), tally)
    assert tally.total() >= 2
    soak.check_the_result(
        out_dir, soak.run_undisturbed(tmp_path / "plain", steps), is_elastic=False
    )
