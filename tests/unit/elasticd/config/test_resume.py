"""Where a profile looks for checkpoints, and which settings it accepts."""

import shlex

import pytest

from elasticd.config.flags import parse_flags
from elasticd.config.resume import build_resume_spec
from elasticd.errors import UsageError


def build(command, working_dir=None):
    return build_resume_spec(parse_flags(shlex.split(command), {}), working_dir)


@pytest.mark.parametrize(
    ("args", "text", "directory"),
    [
        ("--config job.yaml", "output_dir: a  # the run\n", "a"),
        ("--config=job.yaml", "\ufeffoutput_dir: 'a b'\r\nlr: !ref <x>\r\n", "a b"),
        ("job.yaml", "training:\n  output_dir: 2024\n", "2024"),
        ("job.json", '{\n\t"output_dir": "a"\n}', "a"),
        ("--config job.yaml --output_dir b", "output_dir: a", "b"),
        ("job.yaml train.output_dir=b", "output_dir: a", "b"),
        ("job.yaml", "sft: {output_dir: a}\ndpo: {output_dir: b}", "trainer_output"),
        ("job.yaml", "output_dir: runs/${name}", "trainer_output"),
        ("job.yaml", "output_dir: null", "trainer_output"),
        ("job.yaml", "output_dir: [", "trainer_output"),
        ("job.json", '{"output_dir": "a"}\n{"output_dir": "a"}', "trainer_output"),
        ("missing.yaml", "", "trainer_output"),
    ],
)
def test_the_directory_comes_from_a_flag_a_config_file_or_the_default(
    tmp_path, args, text, directory
):
    for name in ("job.yaml", "job.json"):
        (tmp_path / name).write_bytes(text.encode())
    spec = build(f"--profile huggingface train.py {args}", tmp_path)
    assert spec.directory == tmp_path / directory
    assert bool(spec.default_for_script) == (directory == "trainer_output")


@pytest.mark.parametrize(
    ("command", "error"),
    [
        ("--profile lightning --snapshot-every -1 t.py", "or 0 for no snapshots; not -1"),
        ("--snapshot-every 5 t.py", "needs a --profile that takes snapshots: lightning, hugg"),
        ("--profile megatron --snapshot-every 5 t.py --save a", "that takes snapshots"),
        ("--resume-existing t.py", "--resume-existing needs --profile or --checkpoint-glob"),
        ("--profile lightning --fresh --resume-existing t.py", "leave out one of them"),
        ("--profile huggingface --no-python t.sh", "name the directory"),
        ("--profile deepspeed t.py", "since the script has no --save_dir"),
    ],
)
def test_a_setting_that_cannot_work_is_refused_with_the_fix(command, error):
    with pytest.raises(UsageError, match=error):
        build(command)
