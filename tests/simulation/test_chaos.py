import pytest

from elasticd.agent.core.model.cluster_state import Peer, VoterSet, abandon_run, create_run
from elasticd.agent.core.model.settings import JobSettings
from tests.simulation import chaos


@pytest.mark.parametrize("first", range(0, 300, 100))
def test_random_faults_break_no_rule_and_the_job_resumes(first):
    assert list(filter(None, map(chaos.failure, range(first, first + 100)))) == []


def test_an_agent_that_creates_a_second_run_gives_it_another_id():
    me = Peer("a", "a:1", "instance")
    first = create_run(me, JobSettings(), None)
    assert create_run(me, JobSettings(), abandon_run(first)).job.run_id != first.job.run_id


def test_a_seed_replays_exactly(capsys):
    traces = []
    for seed in (7, 7, 8):
        chaos.play(seed, trace=True)
        traces.append(capsys.readouterr().out)
    assert traces[0] == traces[1] != traces[2]


def test_without_the_majority_rule_the_job_splits(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(VoterSet, "is_quorum", lambda self, present: bool(present))
        seed = next(seed for seed in range(300) if ": two " in (chaos.failure(seed) or ""))
        assert chaos.failure(seed) == chaos.failure(seed)
    assert chaos.failure(seed) is None
