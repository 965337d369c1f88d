"""`elasticctl lint`."""

import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from elasticd.checks import lint_rules, shell_parser
from elasticd.ctl import parser
from tests.harness import ROOT

EXAMPLES = ROOT / "examples"
FINDINGS = {
    "accelerate_slurm": "4 no-warning, 8 accelerate-launch, 13 early-expansion",
    "bare_slurm": "5 no-warning, 7 risky-variable, 8 risky-variable, 9 risky-variable, "
    "13 kill-by-name, 14 removes-cache, 16 bare-python, 17 fixed-master, 19 hides-status",
    "lightning_deepspeed": "3 tasks-and-gpus, 5 fixed-exclude, 7 bare-python, 7 debugger-wait, "
    "8 lightning-slurm, 8 zero-shards, 10 braces, 11 fixed-checkpoint",
    "megatron": "7 torchrun, 10 recovery-off, 11 exit-zero, 11 rank-count, 13 resets-on-restart, "
    "15 kill-on-bad-exit, 17 pipe-hides-status",
    "platform": "3 removes-checkpoints, 4 scaled-rate, 6 torchrun, 8 empty-value, 9 hides-status, "
    "9 sleeps",
}


def findings_in(text):
    findings = lint_rules.lint_script(shell_parser.parse(text))
    return ", ".join(dict.fromkeys(f"{finding.line} {finding.rule}" for finding in findings))


@pytest.mark.parametrize("example", FINDINGS)
def test_each_finding_has_its_line_also_with_crlf_and_the_fixed_script_has_none(example):
    before, after = (
        next(EXAMPLES.glob(f"{example}/{n}.*")).read_text() for n in ("before", "after")
    )
    assert (findings_in(before), findings_in(after)) == (FINDINGS[example], "")
    assert findings_in(before.replace("\n", "\r\n")) == f"1 crlf, {FINDINGS[example]}"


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
def test_shell_syntax_is_understood(script, found):
    assert findings_in(script) == found


@pytest.mark.parametrize(
    ("script", "found"),
    [
        ("accelerate launch a.py", "1 accelerate-default-config, 1 accelerate-launch"),
        ("accelerate-launch --config a --mpirun_hostfile h a", "1 accelerate-launch, 1 hostfile"),
        ("trl sft --config a.yaml | tee log", "1 pipe-hides-status, 1 trl-command"),
        ("accelerate config default\nelasticd run a.py", "1 accelerate-config-unused"),
        ("elasticd run --nnodes 2 --no-python deepspeed a.py", "1 nested-launcher"),
        (
            "elasticd run --no-python env A=1 /env/bin/torchrun a.py",
            "1 nested-launcher, 1 torchrun",
        ),
        (
            'L="accelerate launch --config a"\nC="$L a.py"\nelasticd run --no-python bash -c "$C"',
            "1 accelerate-launch, 3 nested-launcher",
        ),
        ("elasticd run --profile deepspeed a.py --strategy deepspeed --b", ""),
        ("elasticd run --log-dir /scratch/deepspeed a.py", ""),
        ("pip install accelerate trl\nelasticd run -m trl.scripts.sft", ""),
    ],
)
def test_other_launchers_are_found(script, found):
    assert findings_in(script) == found


RECIPE = re.search(r"(?s)```sh\n(.*?)```", (ROOT / "docs/how-to/slurm.md").read_text())[1]


@pytest.mark.parametrize(
    ("old", "new", "found"),
    [
        ("", "", ""),
        ("srun --no-kill", "srun", "11 step-dies-with-node"),
        ("srun --no-kill", "srun --no-kill=off", "11 step-dies-with-node"),
        ("srun --no-kill --kill-on-bad-exit=0", "srun -c 8 -k -K0", ""),
        ("srun --no-kill", 'OPTIONS="--no-kill"\nsrun $OPTIONS', ""),
        ("srun --no-kill", "export SLURM_NO_KILL=1\nsrun", ""),
        ("#SBATCH --no-kill", "", "11 job-dies-with-node"),
        (" --kill-on-bad-exit=0", "", "11 site-kills-on-bad-exit"),
        ("--wait=0", "--wait 60", "11 srun-wait"),
        ('"2:$SLURM_NNODES"', "4", "11 no-spare"),
        ('"2:$SLURM_NNODES"', "$SLURM_NNODES", "11 no-spare"),
        ('"2:$SLURM_NNODES"', "3", ""),
        ('"2:$SLURM_NNODES"', "$((SLURM_NNODES - 1))", ""),
        ("srun --no-kill --kill-on-bad-exit=0 --wait=0", "", "12 no-srun"),
        ("node=1\n#SBATCH --gpus-per-node=8", "node=8\n#SBATCH --gpus-per-task=1", "4 binds-gpus"),
        ("--gpus-per-node=8", "--gpus-per-task=8", ""),
        ("USR1@120", "SIGUSR1@20", "6 late-warning"),
        ("USR1@120", "R:10", ""),
        ("USR1@120", "TERM@120", "6 wrong-signal"),
        ("#SBATCH --requeue", "#SBATCH --no-requeue", "8 requeue-refused"),
        ("#SBATCH --open-mode=append", "", "8 requeue-truncates"),
        ("train.py", "train.py || exit\nsrun -N1 --gpus-per-task=1 ./evaluate", ""),
        ("--nodes=4", "--nodes=2-4", ""),
        ("-per-node=1\n#SBATCH --gpus-per-node=8", "=4\n#SBATCH --gpus-per-task=8", ""),
        (
            "-per-node=1\n#SBATCH --gpus-per-node=8",
            "=32\n#SBATCH --gpus-per-task=1",
            "4 binds-gpus",
        ),
    ],
)
def test_the_documented_batch_script_is_clean_and_each_trap_is_found(old, new, found):
    assert old in RECIPE
    assert findings_in(RECIPE.replace(old, new)) == found


FRAGMENTS = [*"\\\n\r #'\"()|\0", "$(", "<<", "EOF", "bash ", "--a", "srun ", "python a.py", "A="]
FRAGMENTS += ["rm -rf a", "killall", "#SBATCH -n 8 --nodes=0", "--devices 2", "elasticd run "]


@given(st.lists(st.sampled_from(FRAGMENTS) | st.text(max_size=3), max_size=60).map("".join))
def test_any_text_gives_lines_that_exist(text):
    lines = 1 + text.replace("\r\n", "\n").replace("\r", "\n").count("\n")
    findings = lint_rules.lint_script(shell_parser.parse(text))
    assert all(1 <= finding.line <= lines for finding in findings)


def test_a_script_in_utf16_is_refused_with_the_cause(tmp_path, capsys):
    (tmp_path / "a.sh").write_text("torchrun a.py\n", "utf-16")
    assert parser.main(["lint", str(tmp_path / "a.sh")]) == 1
    assert "UTF-16" in capsys.readouterr().err


def test_the_script_is_never_run(tmp_path, capsys):
    (tmp_path / "a.sh").write_text(f"$(touch {tmp_path}/ran)\nrm -rf \x1b[2J\n", "utf-8-sig")
    assert parser.main(["lint", str(tmp_path / "a.sh")]) == 1
    assert ("\x1b" in capsys.readouterr().out, (tmp_path / "ran").exists()) == (False, False)
    parser.main(["lint", "--json", str(tmp_path / "a.sh")])
    found = json.loads(capsys.readouterr().out)["findings"]
    assert [finding["rule"] for finding in found] == ["encoding", "removes-checkpoints"]


@pytest.mark.parametrize(
    "text",
    [
        'case "$1" in\n  --lr=*) LR=1 ;;\n  --fast | -f) LR=2 ;;\nesac\nelasticd run a.py',
        "#SBATCH --ntasks=4 --ntasks-per-node=1 --gres=gpu:8\nsrun elasticd run a.py",
        "#SBATCH -N2 --gpus-per-task=8\nA=$(hostname | head -n 1)\nsrun elasticd run a.py",
        "#SBATCH --signal=B:USR1@90\ntrap 'scancel -s USR1 $SLURM_JOB_ID' USR1",
        "#!/bin/bash -eu\nelasticd run a.py\necho DONE",
        "#SBATCH --nodes=2 --ntasks-per-node=8\n#SBATCH --gpus=16\nsrun elasticd run a.py",
    ],
)
def test_a_correct_script_has_no_findings(text):
    assert lint_rules.lint_script(shell_parser.parse(text)) == []
