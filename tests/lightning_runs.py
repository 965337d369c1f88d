"""Places faults in Lightning jobs that have the callback of e2e/jobs/lightning_probe.py."""

import json
import os
import shutil
import signal
from collections import Counter, namedtuple

from tests.harness import JOBS, read_lines

PROFILE = [
    "--profile=lightning",
    "--checkpoint-dir=out",
    "--snapshot-every=1",
    "--max-restarts=999",
]
Outcome = namedtuple("Outcome", "repeated_steps no_snapshots_reason")


def install_probe(folder, pauses=()):
    """Returns the variables that add the probe to each Trainer, by Lightning's entry point."""
    (info := folder / "plugins" / "probe-1.dist-info").mkdir(parents=True, exist_ok=True)
    (info / "METADATA").write_text("Name: probe\nVersion: 1\n")
    entry_point = (
        "[lightning.pytorch.callbacks_factory]\nprobe = lightning_probe:create_callbacks\n"
    )
    (info / "entry_points.txt").write_text(entry_point)
    shutil.copy(JOBS / "lightning_probe.py", info.parent)
    paths = filter(None, [str(info.parent), os.environ.get("PYTHONPATH")])
    return {"PYTHONPATH": os.pathsep.join(paths), "PROBE_PAUSES": json.dumps(pauses)}


class Faults:
    """Follows the places at which the job's last rank waits."""

    def __init__(self, folder):
        self._notes = folder / "notes.jsonl"
        self._count = 0

    def next_pause(self, agent):
        def pauses():
            return [note for note in read_lines(self._notes) if "pid" in note][self._count :]

        pause = agent.until(pauses, "the next pause")[0]
        self._count += 1
        return pause

    def kill(self, agent, pause, lag=0):
        """Kills the waiting rank, once the agents have the snapshot of the last complete step."""
        if step := pause.get("memory_step"):
            agent.status(
                lambda s: (s["checkpoint"]["memory_step"] or 0) in range(step - lag, step + 1)
            )
        agent.warm()
        os.kill(pause["pid"], signal.SIGKILL)

    def repeated_steps(self, scenario=""):
        notes = [note for note in read_lines(self._notes) if note.get("scenario") == scenario]
        counts = Counter(note["step"] for note in notes if note["rank"] == 0)
        return sorted((counts - Counter(set(counts))).elements())


def release_for_stop(agent, folder):
    """Lets the waiting rank go on once a stop has been requested, and waits for the stop."""
    agent.status(lambda status: "stop" in status["job"]["reason"])
    (folder / "release").touch()
    agent.wait(75)


def run_scenarios(folder, agent, names):
    """Checks that each of e2e/jobs/lightning_scenarios.py's runs ends as an undisturbed one.

    `agent` must be that of the last rank.
    """
    faults, outcomes = Faults(folder), {}
    for name in names:
        while "finished" not in (pause := faults.next_pause(agent)):
            # DeepSpeed's step may end a batch after Lightning's.
            faults.kill(agent, pause, lag=int(name.startswith("zero")))
        expected, results = (
            [json.loads(path.read_text()) for path in sorted(folder.glob(f"{name}-{kind}-*.json"))]
            for kind in ("undisturbed", "disturbed")
        )
        assert expected
        assert results == expected, name
        reason = agent.status()["checkpoint"]["snapshots"]["reason"]
        outcomes[name] = Outcome(faults.repeated_steps(name), reason)
        faults.kill(agent, pause)
    return outcomes
