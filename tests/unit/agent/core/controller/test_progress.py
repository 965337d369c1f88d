"""The steps that the cluster state records as saved."""

from elasticd.agent.runtime.ipc.worker_messages import CheckpointSaved
from tests.story import Story


def test_a_scripts_own_save_does_not_replace_the_step_of_its_checkpointer():
    story = Story()
    story.launch(resume=0, step=20)
    story.saves(10, resumed_from=0)
    story.all_send(CheckpointSaved(20))
    story.wait(10)
    assert [event["step"] for event in story.logged("checkpoint")] == [10]
