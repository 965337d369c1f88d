"""The stored goodput statistics and step times."""

from elasticd.agent.core.model.goodput import GoodputStats, TimeBreakdown
from elasticd.state import goodput_history
from elasticd.state.directory import StateDir
from elasticd.state.goodput_history import HistoryRecorder


def test_a_month_of_step_times_stays_small_and_spans_the_month(tmp_path):
    recorder = goodput_history.HistoryRecorder(StateDir(tmp_path))
    for step in range(0, 30 * 86400, 60):
        goodput = GoodputStats(0, step, 0, TimeBreakdown("training", step=step, step_s=1.0))
        recorder.add_sample(goodput)
    goodput_file = goodput_history.GoodputFile("job", goodput)
    recorder.write(goodput_file, is_last=True)
    points = goodput_history.read_step_times(StateDir(tmp_path))
    assert 256 <= len(points) <= goodput_history.MAX_POINTS
    assert (points[0][0] < 86400, points[-1][0] > 29 * 86400) == (True, True)
    assert goodput_history.read_goodput(StateDir(tmp_path)) == goodput_file


def test_an_earlier_job_does_not_thin_out_the_step_times(tmp_path):
    recorder = HistoryRecorder(StateDir(tmp_path))
    for began_at in (0, 1e7):
        for step in range(5):
            current = TimeBreakdown("training", step=step, step_s=1.0)
            recorder.add_sample(GoodputStats(began_at, began_at + step, 0, current))
    assert [at - 1e7 for at, _, _ in recorder.points] == [0, 1, 2, 3, 4]


def test_the_statistics_are_written_rarely_but_at_a_pause_and_at_the_end(tmp_path):
    state_dir = StateDir(tmp_path)
    recorder = HistoryRecorder(state_dir)

    def write(now, category="training", is_last=False):
        goodput = GoodputStats(0, now, 0, TimeBreakdown(category))
        recorder.write(goodput_history.GoodputFile("job", goodput), is_last)
        return goodput_history.read_goodput(state_dir).goodput.updated_at

    assert sorted({write(3600 + tick / 2) for tick in range(241)}) == [3600, 3660, 3720]
    assert [write(3721, "paused"), write(3722), write(3723, is_last=True)] == [3721, 3722, 3723]
