"""Makes the README's pictures from a real run: the trainer on 3 nodes and a spare, with faults.

The GPUs come from the tests' fake NVML library. The screenshots need chromium.
"""

import io
import os
import signal
import tempfile
from pathlib import Path

from rich.console import Console
from rich.terminal_theme import MONOKAI

from elasticd.ctl.views import status_table
from tests import dpo_runs
from tests.cluster import Job, c10d, kill_worker
from tests.hardware import Hardware
from tests.harness import ROOT, Launcher, run


def screenshot(page: Path, name: str, size: str) -> None:
    flags = ["--headless", "--no-sandbox", "--hide-scrollbars", "--disable-background-networking"]
    picture = ROOT / "docs" / name
    run("chromium", *flags, f"--window-size={size}", f"--screenshot={picture}", page.as_uri())


def main() -> None:
    with tempfile.TemporaryDirectory() as name, Launcher(directory := Path(name)) as launcher:
        command = dpo_runs.flags("run", "--max_iters", 10_000, "--step_save_iters", 200)
        job = Job(launcher, [*c10d(), "--rdzv-id", "dpo", "--nnodes", "3"], command)
        machines = {node: Hardware(directory, node) for node in ("gpu1", "gpu2", "gpu3", "gpu4")}

        def train(steps: int) -> dict:
            first = job["gpu1"].status(lambda s: s["job"]["step"])["job"]["step"]
            return job["gpu1"].status(lambda s: (s["job"]["step"] or 0) > first + steps)

        for node, hardware in machines.items():
            job.start(node, *hardware.flags, env=hardware.env).status(lambda s: s["job"]["leader"])
        train(300)
        kill_worker(job["gpu2"])
        train(200)
        os.kill(job["gpu1"].running()[0], signal.SIGSTOP)
        train(200)
        machines["gpu3"].xid(0, 79)
        status = train(220)
        job["gpu1"].ctl("report", "-o", directory / "report.html")
        console = Console(record=True, width=100, file=io.StringIO(), highlight=False)
        console.print("$ elasticctl status", status_table.render_status(status))
        code_format = "<body style='background:{background};color:{foreground}'><pre>{code}</pre>"
        html = console.export_html(theme=MONOKAI, inline_styles=True, code_format=code_format)
        (directory / "status.html").write_text(f"<!doctype html><meta charset=utf-8>{html}")
        screenshot(directory / "status.html", "status.png", "820,290")
        screenshot(directory / "report.html", "report.png", "1060,1060")


if __name__ == "__main__":
    main()
