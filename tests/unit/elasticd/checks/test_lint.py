import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from elasticd.checks import lint_rules, shell_parser
from elasticd.ctl import parser
from tests.harness import ROOT

EXAMPLES = ROOT / "examples"
TRAPS = {
    "bare_slurm": "5 no-warning, 7 risky-variable, 8 risky-variable, 9 risky-variable, "
    "13 kill-by-name, 14 removes-cache, 16 bare-python, 17 fixed-master, 19 hides-status",
    "lightning_deepspeed": "3 tasks-and-gpus, 5 fixed-exclude, 7 bare-python, 7 debugger-wait, "
    "8 lightning-slurm, 8 zero-shards, 10 braces, 11 fixed-checkpoint",
    "megatron": "7 torchrun, 10 recovery-off, 11 exit-zero, 11 rank-count, 13 resets-on-restart, "
    "15 kill-on-bad-exit, 17 pipe-hides-status",
    "platform": "3 removes-checkpoints, 4 scaled-rate, 6 torchrun, 8 empty-value, 9 hides-status, "
    "9 sleeps",
}


def traps(text):
    return ", ".join(
        dict.fromkeys(
            f"{t.line} {t.rule}" for t in lint_rules.lint_script(shell_parser.parse(text))
        )
    )


@pytest.mark.parametrize("example", TRAPS)
def test_each_trap_has_its_line_also_with_crlf_and_the_mended_script_has_none(example):
    before, after = (
        next(EXAMPLES.glob(f"{example}/{n}.*")).read_text() for n in ("before", "after")
    )
    assert (traps(before), traps(after)) == (TRAPS[example], "")
    assert traps(before.replace("\n", "\r\n")) == f"1 crlf, {TRAPS[example]}"


@pytest.mark.parametrize(
    ("script", "found"),
    [
        ("run a \\ \n  --finetune", "1 text-after-backslash, 2 resets-on-restart"),
        ("run a \\ # why\n  --b", "1 text-after-backslash"),
        ("run a \\\n# --b \\\n  --finetune", "2 comment-in-command, 3 resets-on-restart"),
        ("run a\n\n  --finetune", "3 missing-backslash, 3 resets-on-restart"),
        ("run a \\\n\n  --b", "3 missing-backslash"),
        ("ARGS=(\n  --a  # it's fine\n  --finetune\n)", "3 resets-on-restart"),
        ("cat > a.txt <<EOF\nit's pkill -f\nEOF\nkillall a", "4 kill-by-name"),
        ("sbatch <<-'EOF'\n\tpkill -f a\n\tEOF\nkillall a", "2 kill-by-name, 4 kill-by-name"),
        ("A=$(cat <<EOF\nx\nEOF\n)\nkillall a", "5 kill-by-name"),
        ("cat <<EOF\nno end", "1 unclosed"),
        ("x=$((1 << n)); cat <<< a\nkillall a", "2 kill-by-name"),
        ("# pkill -f a\necho 'pkill -f a' ${#a} $#\nexport CUDA_LAUNCH_BLOCKING=0", ""),
        ("#SBATCH -N2\nsrun elasticd run --node_rank $SLURM_PROCID a.py", "2 early-expansion"),
        ("#SBATCH -N2\nsrun bash -c 'elasticd run --node_rank $SLURM_PROCID a.py'", ""),
        ("#SBATCH --signal=B:USR1@90", "1 signals-the-shell"),
        ("LR=$((WORLD_SIZE * 2))\nelasticd run --nnodes 2:4 a.py", "1 scaled-rate"),
    ],
)
def test_the_shells_own_traps(script, found):
    assert traps(script) == found


PIECES = [
    "\\",
    "\n",
    "\r",
    " ",
    "#",
    "'",
    '"',
    "(",
    ")",
    "$(",
    "<<",
    "EOF",
    "bash ",
    "--a",
    "|",
    "\0",
]
WORDS = [
    "srun ",
    "python a.py",
    "rm -rf a",
    "killall",
    "#SBATCH -n 8 --nodes=0",
    "--devices 2",
    "A=",
]


@given(st.lists(st.sampled_from(PIECES + WORDS) | st.text(max_size=3), max_size=60).map("".join))
def test_any_text_gives_lines_that_exist(text):
    lines = 1 + text.replace("\r\n", "\n").replace("\r", "\n").count("\n")
    assert all(1 <= trap.line <= lines for trap in lint_rules.lint_script(shell_parser.parse(text)))


def test_the_script_is_never_run(tmp_path, capsys):
    (tmp_path / "a.sh").write_text(f"$(touch {tmp_path}/ran)\nrm -rf \x1b[2J\n", "utf-16")
    assert parser.main(["lint", str(tmp_path / "a.sh")]) == 1
    assert ("\x1b" in capsys.readouterr().out, (tmp_path / "ran").exists()) == (False, False)
    parser.main(["lint", "--json", str(tmp_path / "a.sh")])
    found = json.loads(capsys.readouterr().out)["findings"]
    assert [trap["rule"] for trap in found] == ["encoding", "removes-checkpoints"]


@pytest.mark.parametrize(
    "text",
    [
        'case "$1" in\n  --lr=*) LR=1 ;;\n  --fast | -f) LR=2 ;;\nesac\nelasticd run a.py',
        "#!/bin/bash -eu\nelasticd run a.py\necho DONE",
        "#SBATCH --nodes=2 --ntasks-per-node=8\n#SBATCH --gpus=16\nsrun elasticd run a.py",
    ],
)
def test_what_only_looks_like_a_trap(text):
    assert lint_rules.lint_script(shell_parser.parse(text)) == []
