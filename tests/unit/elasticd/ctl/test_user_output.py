"""What people read: the status, the report, the help and the doctor's findings."""

import json
import re
from html.parser import HTMLParser

import pytest

from elasticd.agent.core.model import replace
from elasticd.agent.core.model.goodput import GoodputStats, TimeBreakdown
from elasticd.checks import doctor
from elasticd.config import job
from elasticd.config.flags import RunFlagParser
from elasticd.ctl import parser
from elasticd.ctl.views import report
from elasticd.ctl.views.status_table import print_status
from elasticd.state import goodput_history, journal
from elasticd.state.directory import StateDir
from tests.hardware import GPU_IS_LOST, Hardware
from tests.harness import BIN, free_port, need_program, run
from tests.statuses import large_status

NASTY = '</pre><script>alert("x")</script>\x1b[2J\ud800[/bold]'


def test_the_status_of_500_nodes_fits_a_screen_with_the_problems_first(capsys):
    status = large_status(500)
    status["nodes"][77]["findings"] = [NASTY]
    status["nodes"][400] |= {"state": "lost", "reason": "it was silent", "workers": []}
    print_status(status)
    shown = capsys.readouterr().out
    assert len(shown.splitlines()) < 24
    assert re.findall(r"(?m)^(node\d+) ", shown) == ["node400", "node077"]
    assert ("498 healthy nodes" in shown, "\x1b" in shown, "[/bold]" in shown) == (
        True,
        False,
        True,
    )
    print_status(status, everything=True)
    assert len(re.findall(r"(?m)^node\d+ ", capsys.readouterr().out)) == 500


@pytest.mark.parametrize(("no_color", "has_colour"), [("", True), ("1", False)])
def test_a_terminal_gets_colour_unless_told_not_to(monkeypatch, capsys, no_color, has_colour):
    for name, value in {"TTY_COMPATIBLE": "1", "TERM": "xterm", "NO_COLOR": no_color}.items():
        monkeypatch.setenv(name, value)
    print_status(large_status(2))
    assert ("\x1b[32m" in capsys.readouterr().out) == has_colour


def test_the_report_keeps_text_as_text_and_needs_nothing_else(tmp_path):
    fault = {"cause": "crash", "node": NASTY, "ranks": [0], "action": "restart", "evidence": NASTY}
    for at, kind, details in (
        (10, "agent_started", {"job": NASTY, "state_dir": "a"}),
        (11, "generation", {"nodes": [NASTY, "b"]}),
        (15, "incident", fault),
        (16, "generation", {"nodes": ["b"]}),
        (16, "recovered", {"seconds": 1.0}),
        (20, "job_ended", {"state": "failed", "reason": NASTY}),
    ):
        entry = {"time": at, "type": kind, "generation": 1, **details}
        journal.append(tmp_path / "journal.jsonl", entry)
    facts, tags, texts = report.collect_data(StateDir(tmp_path)), [], []
    spans = [(span["start"], span["end"], span["state"]) for span in facts["lanes"]["b"]]
    assert spans == [(11, 15, "training"), (15, 16, "recovering"), (16, 20, "training")]
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.handle_data = texts.append
    parser.feed(report.render_html(facts).encode().decode())
    assert "script" not in [tag for tag, _ in tags]
    assert {a.get("href") or a.get("src") for _, a in tags} == {None, "#incident-1"}
    assert any('evidence  </pre><script>alert("x")</script>\\x1b' in text for text in texts)


def test_a_month_of_step_times_stays_small_and_spans_the_month(tmp_path):
    book = goodput_history.HistoryRecorder(StateDir(tmp_path))
    for step in range(0, 30 * 86400, 60):
        book.add_sample(
            account := GoodputStats(0, step, 0, TimeBreakdown("training", step=step, step_s=1.0))
        )
    book.write("job", account, is_last=True)
    points = goodput_history.read_step_times(StateDir(tmp_path))
    assert 256 <= len(points) <= goodput_history.MAX_POINTS
    assert (points[0][0] < 86400, points[-1][0] > 29 * 86400) == (True, True)
    assert goodput_history.read_goodput(StateDir(tmp_path)) == ("job", account)


def test_every_verb_has_examples_and_completes(capsys, tmp_path):
    verbs = "status top events why logs stacks checkpoint checkpoints drain quarantine release"
    for verb in f"{verbs} pause resume restart stop doctor diagnose report".split():
        with pytest.raises(SystemExit):
            parser.main([verb, "--help"])
        assert re.search(rf"(?s)--json.*examples:\n  elasticctl {verb}", capsys.readouterr().out)
    script = run(BIN / "elasticctl", "completion", "bash").stdout
    trial = 'COMP_WORDS=(elasticctl "$@"); COMP_CWORD=$#; _shtab_elasticctl; echo ${COMPREPLY[@]}'
    for words, completed in ((["quar"], "quarantine"), (["logs", "--fo"], "--follow")):
        assert run(
            need_program("bash"), "-c", f"{script}\n{trial}", "-", *words
        ).stdout.split() == [completed]


def test_the_doctor_finds_each_ailment_and_has_a_mend(tmp_path):
    hardware = Hardware(tmp_path, "a", gpus=2)
    hardware.set(1, error=GPU_IS_LOST)
    hardware.port("1: DOWN")
    (tmp_path / "systemd").mkdir()
    (tmp_path / "systemd" / "logind.conf").write_text("[Login]\n#RemoveIPC=yes\n")
    (tmp_path / "file").touch()
    env = hardware.env | {"TORCH_NCCL_BLOCKING_WAIT": "1", "NCCL_SOCKET_IFNAME": "none0"}
    flags = f"--nnodes 2 --rdzv-backend etcd --rdzv-endpoint 127.0.0.1:{free_port()} /dev/null"
    spec = job.build_config(RunFlagParser().parse(flags.split(), {}), env).job
    spec = replace(spec, entrypoint=replace(spec.entrypoint, python="/bin/false"))
    results = doctor.run_checks(
        doctor.CheckContext(spec, tmp_path / "file" / "run", tmp_path, uid=1000)
    )
    for check, level, words in (
        ("gpus", "error", "it does not answer"),
        ("torch", "error", "/bin/false"),
        ("store", "error", "Connection refused"),
        ("addresses", "error", "NCCL_SOCKET_IFNAME=none0"),
        ("addresses", "warning", "mlx5_0:1 is down"),
        ("limits", "warning", "RemoveIPC"),
        ("checkpoints", "error", "Not a directory"),
        ("variables", "warning", "no NCCL watchdog"),
    ):
        found = [r for r in results if (r.check, r.level) == (check, level) and words in r.text]
        assert found and found[0].fix, (check, results)


def test_the_doctor_passes_a_sound_node_and_minds_a_low_limit(tmp_path):
    doctor = f"ulimit -l 64; exec {BIN}/elasticctl doctor --json --checkpoint-dir {tmp_path}"
    done = run("sh", "-c", doctor, env=Hardware(tmp_path, "a").env)
    texts = [check["text"] for check in json.loads(done.stdout)["checks"]]
    assert (done.returncode, "1 GPU without a fault" in texts) == (0, True)
    assert any(text.startswith("locked memory is limited to 64.0 KiB") for text in texts)
