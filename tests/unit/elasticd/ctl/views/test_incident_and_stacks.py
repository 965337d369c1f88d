"""The output of `elasticctl why` and `elasticctl stacks`."""

import pytest

from elasticd.agent.workers.process_stats import source_location
from elasticd.ctl.views import incident, stacks


def entry(kind, generation=1, **details):
    return {"time": 1000.0, "type": kind, "generation": generation, **details}


def crash(action="restart"):
    evidence = "rank 0 was killed by SIGKILL"
    return entry("incident", cause="crash", node="a", ranks=[0], action=action, evidence=evidence)


def ended(state, reason, generation=1):
    return entry("job_ended", generation, state=state, reason=reason)


def why(*entries, is_live=False):
    journal = [entry("agent_started", 0), entry("generation"), *entries]
    document, lines = incident.explain_job(journal, is_live)
    return document, "\n".join(lines)


def test_a_restart_that_was_refused_is_not_reported_as_done():
    document, text = why(crash(), ended("failed", "ckpt.pt is corrupt"))
    assert text.startswith("The job failed at ")
    assert "reason    ckpt.pt is corrupt" in text
    assert "action    a restart was planned, but no worker was started again" in text
    assert "cost" not in text
    assert (document["restarted"], document["outcome"]["state"]) == (False, "failed")


@pytest.mark.parametrize("incidents", [[], [crash("fail")]], ids=["no incident", "incident"])
@pytest.mark.parametrize(
    ("last", "is_live", "headline"),
    [
        (ended("failed", "the reason"), False, "The job failed"),
        (ended("stopped", "the reason"), False, "The job was stopped"),
        (entry("agent_ended", state="failed", reason="the reason"), False, "This node left"),
        (entry("paused", reason="the reason"), True, "The job was paused"),
        (entry("waiting", reason="has the reason"), True, "The job began to wait"),
    ],
)
def test_every_ending_and_pause_is_shown_with_its_reason(incidents, last, is_live, headline):
    document, text = why(*incidents, last, is_live=is_live)
    assert text.startswith(headline)
    assert "the reason" in text
    assert "the reason" in document["outcome"]["reason"]
    assert "restarted" not in text


def test_a_pause_for_a_failed_save_shows_the_cause_until_a_save_succeeds():
    refused = [entry("stop_refused", step=9, reason="Disk quota exceeded")]
    refused += [entry("paused", reason="a stop that could not save step 9")]
    assert "step 9 was not saved: Disk quota exceeded" in why(*refused, is_live=True)[1]
    assert "quota" not in why(*refused, entry("checkpoint", step=9), is_live=True)[1]


def test_an_agent_that_was_killed_is_not_taken_for_a_healthy_job():
    document, text = why()
    assert document["outcome"]["state"] == "unknown"
    assert "recorded no result" in text


def test_a_healthy_job_has_nothing_to_explain():
    assert why(is_live=True) == (None, "There has been no incident.")
    assert why(entry("paused", reason="x"), entry("resumed"), is_live=True)[0] is None
    assert why(ended("succeeded", "every worker exited with status 0"))[0] is None


def test_a_restart_is_reported_once_it_has_happened_and_names_its_checkpoint():
    assert "no worker has started yet" in why(crash(), is_live=True)[1]
    restart = [entry("checkpoint_given", 2, path="/out/checkpoint-20"), entry("generation", 2)]
    document, text = why(crash(), *restart, entry("recovered", 2, seconds=1.5), is_live=True)
    assert "action    the workers were restarted\ngiven     /out/checkpoint-20\ncost" in text
    assert (document["given"], document["outcome"]) == ("/out/checkpoint-20", None)


def test_a_later_run_is_not_taken_for_the_restart_of_an_earlier_one():
    again = [entry("agent_started"), entry("checkpoint_given", 2, path="/out/last.ckpt")]
    again += [entry("generation", 2), entry("recovered", 2, seconds=1.0)]
    document, text = why(crash(), ended("failed", "too few nodes"), *again, is_live=True)
    assert (document["restarted"], document["seconds_lost"]) == (False, None)
    assert "too few nodes" not in text
    assert text.endswith("The workers were last told to resume from /out/last.ckpt.")


def test_stacks_leave_out_the_threads_of_elasticd_only():
    def thread(name, *files):
        return {"name": name, "frames": [[file, 1, "f"] for file in reversed(files)]}

    starter, library = "/lib/python3.11/threading.py", "/site-packages/elasticd/trainer"
    threads = [
        thread("MainThread", "/elasticd/agent/runtime/boot.py", f"{library}/dpo/train.py"),
        thread("fence", starter, f"{library}/checkpoint/fence.py", starter),
        thread("elasticd-barrier", starter, f"{library}/client/step_barrier.py"),
        thread("uploader", starter, "/job/train.py", f"{library}/phases.py"),
    ]
    (group,) = stacks.group_stacks([{"rank": 0, "node": "a", "problem": None, "threads": threads}])
    assert [thread["name"] for thread in group["threads"]] == ["MainThread", "uploader"]


def test_an_installed_script_is_not_located_in_a_frozen_module():
    frames = [["<frozen posixpath>", 451, "realpath"], ["/site-packages/trl/sft.py", 9, "<module>"]]
    assert source_location(frames) == "sft.py:9 (in realpath)"
