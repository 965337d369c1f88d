"""A trainer that has both its own checkpoints and a profile's snapshots."""

import pytest

from elasticd.agent.core import actions, events
from elasticd.agent.core.consensus.admission import AdmissionCheck
from elasticd.agent.core.messages import CommandRequest
from elasticd.agent.core.model.external_checkpoints import ScanResult
from elasticd.agent.core.model.job import ExternalCheckpoint, TrainerLaunch
from elasticd.agent.core.model.policy import ProfilePolicy
from elasticd.agent.core.model.snapshots import (
    CheckpointerInfo,
    HeldSnapshot,
    SnapshotKey,
    SnapshotReport,
)
from elasticd.agent.core.supervisor import worker_group
from elasticd.agent.core.supervisor.worker_group import WorkerGroupStatus
from elasticd.agent.runtime.ipc.worker_messages import (
    AttachFailed,
    CheckpointSaved,
    StepCompleted,
    TrainerAttached,
    TrainingResumed,
)
from elasticd.agent.view import make_view
from elasticd.daemon.status import build_status
from elasticd.state.event_text import format_event
from tests.story import Story

LAUNCH = TrainerLaunch("series", may_omit_flags=True)
SNAPSHOTS = "/out/_elasticd/series/call"


def make_story(guesses_directory=False, launch=LAUNCH, **policy):
    profile = ProfilePolicy("huggingface", None, "no callback", guesses_directory)
    story = Story(scans_checkpoints=True, profile=profile, **policy)
    finds(story, None, launch)
    return story


def finds(story, step, launch=LAUNCH):
    newest = step and ExternalCheckpoint(f"/out/checkpoint-{step}", step, at=step)
    story.scan_result = ScanResult(newest, launch=launch)


def trains(story, start_step, step, reason=""):
    story.launch()
    story.all_send(TrainerAttached(reason, "/out"))
    story.all_send(TrainingResumed(start_step))
    story.all_send(StepCompleted(step))


def has_snapshot(story, step, is_on_disk=False):
    generation = story.starts[-1].generation
    info = CheckpointerInfo(generation, 1, 0, SNAPSHOTS, "staging", 1, None, 0, None, None, True)
    held = HeldSnapshot(
        SnapshotKey(generation, 1, step, False, SNAPSHOTS, 2), (0, 1), (0, 1), False
    )
    commit = ("staging", step) if is_on_disk else None
    story.tell(events.SnapshotsChanged(SnapshotReport((held,), info, last_commit=commit)))


def saved(story):
    return build_status("job", make_view(story.node, story.now), {})["checkpoint"]


def last_text(story, entry_type):
    return format_event({"type": entry_type, "generation": 2, **story.logged(entry_type)[-1]})


def test_the_status_and_the_events_say_whether_there_are_snapshots():
    story = make_story()
    story.launch()
    assert saved(story)["snapshots"] == {"on": False, "reason": "no callback"}
    story.sends(0, AttachFailed("too old"))
    story.sends(0, TrainerAttached())
    story.sends(1, AttachFailed("too old"))
    assert saved(story)["snapshots"] == {"on": True, "reason": None}
    story.fails()
    trains(story, 0, 1)
    story.sends(1, TrainerAttached("no memory"))
    assert saved(story)["snapshots"] == {"on": False, "reason": "no memory"}
    assert [event["reason"] for event in story.logged("snapshots")] == [
        "too old",
        None,
        "no memory",
    ]
    assert last_text(story, "snapshots").endswith("own checkpoints: no memory")


def test_a_trainer_that_saves_without_a_callback_is_reported():
    story = make_story()
    story.launch()
    story.wait(60)
    assert story.logged("snapshots") == []
    finds(story, 10)
    story.wait(10)
    assert story.logged("snapshots") == [{"on": False, "reason": "no callback"}]


def test_the_durable_step_is_the_newer_of_checkpoint_and_snapshot():
    story = make_story()
    trains(story, 0, 25)
    for checkpoint, snapshot, durable in [(10, None, 10), (10, 15, 15), (20, 15, 20), (20, 25, 25)]:
        finds(story, checkpoint)
        has_snapshot(story, snapshot or 12, is_on_disk=bool(snapshot))
        story.wait(10)
        assert saved(story)["durable_step"] == durable
    assert [event["step"] for event in story.logged("checkpoint")] == [10, 15, 20, 25]


@pytest.mark.parametrize(
    ("checkpoint", "series", "text"),
    [
        (10, "series", "from the snapshot of step 15, or else from /out/checkpoint-10 (step 10)"),
        (None, "series", "from the snapshot of step 15"),
        (20, "series", "from /out/checkpoint-20 (step 20)"),
        (10, "another", "from /out/checkpoint-10 (step 10)"),
    ],
)
def test_a_restart_names_the_newest_state(checkpoint, series, text):
    story = make_story()
    trains(story, 0, 20)
    story.sends(0, CheckpointSaved(10))  # with no checkpoint, it was not saved where scans look
    has_snapshot(story, 15)
    finds(story, checkpoint, TrainerLaunch(series))
    story.fails()
    story.launch()
    assert last_text(story, "checkpoint_given") == f"generation 2: resuming {text}"
    assert story.starts[-1].trainer_launch.snapshot_series == series


@pytest.mark.parametrize("has_step", [True, False])
def test_snapshots_are_progress_for_the_restart_budget(has_step):
    story = make_story()
    checkpoint = ExternalCheckpoint("/out/epoch", 10 if has_step else None, story.now)
    story.scan_result = ScanResult(checkpoint, launch=LAUNCH)
    for step in range(11, 17):
        trains(story, step - 1, step)
        has_snapshot(story, step)
        story.fails()
    for _ in range(3):
        assert story.node.cluster_state.job.pending_result is None
        trains(story, 16, 16)
        story.fails()
    assert "without getting past step 16" in story.node.cluster_state.job.pending_result.reason


def restarted_with_flags(**policy):
    story = make_story(max_restarts=1, **policy)
    trains(story, 0, 12)
    finds(story, 10, policy.get("launch", LAUNCH))
    story.fails()
    story.launch(warm=True)
    return story


@pytest.mark.parametrize(
    ("status", "output"),
    [
        (2, "usage: train.py [-h]\ntrain.py: error: unrecognized arguments: --ckpt_path /out"),
        (2, "train.py: error: the following arguments are required: --model_name_or_path"),
        (2, "Error: No such option: --ckpt_path"),
        (1, "FATAL Flags parsing error: Unknown command line flag 'ckpt_path'"),
        (1, "ValueError: Some specified arguments are not used by the HfArgumentParser: ['--a']"),
    ],
)
def test_a_script_that_rejects_the_flag_is_started_warm_without_it_for_free(status, output):
    story = restarted_with_flags()
    finds(story, 10, TrainerLaunch("series", True, omits_flags=True))
    if output.startswith("ValueError"):
        story.raises(0, output)
    story.exits(0, status, output)
    story.exits(1, -15)
    story.launch()
    scans = [action for action in story.actions if isinstance(action, actions.ScanCheckpoints)]
    assert [scan.context.omits_flags for scan in scans if scan.purpose == "launch"][-2:] == [0, 1]
    assert (story.starts[-1].cold_reason, len(story.logged("incident"))) == (None, 1)
    story.exits(0, status, output)  # so the flag was not the cause
    story.exits(1, -15)
    assert "all restarts are used up" in story.result.reason


@pytest.mark.parametrize(
    ("launch", "output"),
    [(LAUNCH, "cannot open the data"), (TrainerLaunch("series"), "unrecognized arguments: --a")],
)
def test_the_flag_stays_after_another_error_or_without_a_callback(launch, output):
    story = restarted_with_flags(launch=launch)
    story.exits(0, 2, output)
    story.exits(1, -15)
    assert (len(story.logged("incident")), story.logged("notice")) == (2, [])


def test_the_trainers_directory_is_checked_as_soon_as_it_trains():
    story = make_story()
    story.launch()
    story.scan_result = ScanResult(refusal_reason="it has earlier checkpoints")
    story.all_send(TrainerAttached("", "/real"))
    assert story.node.cluster_state.job.pending_result.reason == "it has earlier checkpoints"


def test_a_guessed_directory_needs_a_callback():
    story = make_story(guesses_directory=True)
    story.launch()
    story.fails()  # before it could have saved anything
    story.launch()
    story.sends(0, AttachFailed("too old"))
    reason = story.node.cluster_state.job.pending_result.reason
    assert reason.endswith("name it with --checkpoint-dir (too old)")


def test_a_pause_finds_the_trainers_last_save():
    story = make_story()
    trains(story, 0, 12, reason="off")
    finds(story, 12)
    story.tell(
        events.MessageReceived(CommandRequest(story.node.cluster_state.leader, "pause", "a"))
    )
    story.exits(0, -15)
    story.exits(1, -15)
    assert (story.node.cluster_state.job.state, saved(story)["durable_step"]) == ("paused", 12)


NOT_EMPTY = "ValueError: Output directory (out) already exists and is not empty."


@pytest.mark.parametrize(
    ("has_only_snapshots", "error", "is_emptied"),
    [
        (True, NOT_EMPTY, True),
        (False, NOT_EMPTY, False),
        (True, "RuntimeError: stack expects a non-empty TensorList", False),
        (True, "OSError: the cache directory is not empty", False),
    ],
)
def test_a_script_that_needs_an_empty_directory_gets_one(has_only_snapshots, error, is_emptied):
    story = make_story()
    trains(story, 0, 3)
    finds(story, None, TrainerLaunch("series", has_only_snapshots=has_only_snapshots))
    story.fails()
    story.launch()
    story.raises(0, error)
    story.fails(1)
    story.wait_for_start()
    scans = [action for action in story.actions if isinstance(action, actions.ScanCheckpoints)]
    assert any(scan.context.needs_empty_directory for scan in scans) == is_emptied
    assert len(story.logged("incident")) == (1 if is_emptied else 2)


def test_the_start_of_a_later_training_call_does_not_hide_that_the_first_has_resumed():
    group = WorkerGroupStatus(generation=1, workers=(), began_at=0)
    for message in (TrainerAttached(), TrainingResumed(100), TrainingResumed(0)):
        group = worker_group._apply_progress(group, message)
    assert group.resumed_from == 100


def test_a_node_with_other_profile_settings_is_rejected():
    def state(every):
        story = Story(scans_checkpoints=True, profile=ProfilePolicy("lightning", every))
        story.node.consensus_state.was_admitted = False
        return story.node.consensus_state

    check = AdmissionCheck(state(None))
    assert check.rejection_reason(state(None).make_heartbeat(0), "run", 0) is None
    assert check.rejection_reason(state(5).make_heartbeat(0), "run", 0) == (
        "there is --profile lightning --snapshot-every 5 here, and --profile lightning in the job"
    )


@pytest.mark.parametrize(("start_step", "count"), [(10, 1), (15, 0)])
def test_a_snapshot_on_disk_that_is_not_restored_is_reported(start_step, count):
    story = make_story()
    story.launch()
    story.scan_result = ScanResult(snapshot_step=15, launch=LAUNCH)
    story.fails()
    trains(story, start_step, 16)
    assert (
        sum("not from the snapshot of step 15" in n["text"] for n in story.logged("notice"))
        == count
    )
