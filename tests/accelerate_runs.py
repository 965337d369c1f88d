"""Kills the ranks of Accelerate scripts at chosen places, and compares launchers' environments."""

import json
import os
import signal

from tests.harness import BIN, JOBS, free_port, run

FAULTS = JOBS / "accelerate_faults.py"
_COMPARED_PREFIXES = (
    "ACCELERATE_",
    "FSDP_",
    "PARALLELISM_",
    "MEGATRON_",
    "KMP_",
    "OMP_",
    "PYTHONP",
)


def start_with_pauses(launcher, words, pauses):
    """Starts `elasticd run` with these words, and with the script under `accelerate_faults.py`."""
    (launcher.folder / "pauses.json").write_text(json.dumps(list(pauses)))
    at = next(index for index, word in enumerate(words) if str(word).endswith(".py"))
    return launcher.start(*words[:at], FAULTS, *words[at:], workers=2)


def kill_when_paused(launcher, attempt, snapshot_step=None):
    (note,) = launcher.notes(1, attempt=attempt, paused=True)
    if snapshot_step:
        launcher.agents[-1].status(lambda s: s["checkpoint"]["memory_step"] == snapshot_step)
    os.kill(note["pid"], signal.SIGKILL)


def first_steps(launcher):
    """Returns the first step that rank 1 has trained in each attempt."""
    notes = [note for note in launcher.notes(rank=1) if "trained" in note]
    return list({note["attempt"]: note["trained"] for note in reversed(notes)}.values())[::-1]


def worker_variables(launch, flags, folder):
    """Returns the variables that matter to Accelerate, as one of the workers has them."""
    record = ["--no_python", "sh", "-c", "env -0 > variables$RANK"]
    own_flags = {
        "accelerate launch": ["--main_process_port", free_port()],
        "elasticd run": ["--metrics-addr", "off", "--state-dir", folder / "state"],
    }
    program, command = launch.split()
    env = {"HF_HOME": str(folder / "hf"), "DS_ACCELERATOR": "cpu", "OMP_NUM_THREADS": "1"}
    done = run(BIN / program, command, *own_flags[launch], *flags, *record, cwd=folder, env=env)
    assert done.returncode == 0, done.stderr
    pairs = (
        item.partition("=") for item in next(folder.glob("variables*")).read_text().split("\0")
    )
    return {
        name: value
        for name, _, value in pairs
        if name.startswith(_COMPARED_PREFIXES) or name in ("WORLD_SIZE", "CUDA_VISIBLE_DEVICES")
    }
