"""Starts and observes jobs of jobs/counter.py."""

import json
import os

from tests.cluster import Job
from tests.harness import JOBS, ROOT, replace_text


class Counter(Job):
    def __init__(self, launcher, flags=(), **options):
        super().__init__(launcher, flags, [JOBS / "counter.py", json.dumps(options)])
        self.folder = launcher.folder

    def start(self, name, *flags, env=None, **options):
        path = [
            str(ROOT / "tests" / "stand_in" / "tripwire"),
            *os.environ.get("PYTHONPATH", "").split(":"),
        ]
        own = {"PYTHONPATH": ":".join(filter(None, path)), "TRIPWIRE": f"{name}.trip"}
        return super().start(name, *flags, env=own | (env or {}), **options)

    def tell(self, name, text):
        replace_text(self.folder / name, text)

    def steady(self, via, size, after=0, tier="memory_step"):
        """Waits until a generation later than `after` has two steps of its own in `tier`."""

        def is_steady(status):
            job, saved = status["job"], status["checkpoint"]
            is_new = job["generation"] > after and job["world_size"] == size
            resumed = saved["resumed_from"]
            return is_new and resumed is not None and (saved[tier] or 0) > resumed + 1

        return self[via].status(is_steady)

    def repeats(self):
        """Returns the steps lost at each restart, and asserts that all restores were right."""
        notes, lost = self._launcher.notes(), []
        assert all(note["is_right"] for note in notes if "resumed" in note)
        for note in notes:
            if "resumed" in note and note["rank"] == 0 and note["attempt"]:
                before = [n for n in notes if n["attempt"] < note["attempt"] and n["rank"] == 0]
                lost.append(before[-1].get("step", before[-1].get("resumed")) - note["resumed"])
        return lost

    def last_step(self):
        return [note["step"] for note in self._launcher.notes() if "step" in note][-1]

    def on_disk(self):
        return sorted(int(path.name[5:]) for path in self.folder.glob("run/step-*"))

    def finish(self, *names):
        self.tell("until", 0)
        for name in names:
            self[name].wait()
        assert self.on_disk()[-1] == self.last_step()
