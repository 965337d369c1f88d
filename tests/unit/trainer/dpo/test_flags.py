"""The command line, the --config file, and the settings that derive from them."""

import pytest

from elasticd.trainer.dpo.config import FLAG_GROUPS, DPOConfig
from elasticd.trainer.dpo.errors import InputError
from elasticd.trainer.dpo.flags import parse_flags
from tests.dpo_runs import REQUIRED_FLAGS


def test_flags_take_nanogpts_spellings():
    words = (
        "--block_size=14_080 --learning-rate 5e-6 --do_ipo=True --shuffle_data False --model tiny"
    )
    config = parse_flags([*REQUIRED_FLAGS, *words.split()])
    assert (config.block_size, config.learning_rate, config.n_layer) == (14080, 5e-6, 2)
    assert (config.effective_loss_type, config.shuffle_data) == ("ipo", False)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--max_iter 3", "did you mean --max_iters?"),
        ("--max_iters many", "--max_iters many: the value should be a valid integer"),
        ("--global_batch_size 0", "--global_batch_size 0: the value should be greater"),
        ("--learning_rate nan", "--learning_rate nan"),
        ("--seed", "argument --seed: expected one argument"),
        ("--model=", "--model needs a value"),
        ("--config", "argument --config: expected one argument"),
        ("--do_ipo maybe", "--do_ipo maybe: the value should be a valid boolean"),
        ("--dtype half", "--dtype half: the value should be 'float32' or 'bfloat16'"),
        ("--n_head 4 --n_kv_head 3", "must divide"),
        ("--do_ipo --loss_type dpo", "contradicts"),
        ("--model org/name --n_layer 2", "--n_layer is for the built-in GPT"),
        ("--grad_clip None", "--grad_clip cannot be None or empty: give 0 for no limit"),
        ("--shuffle_data None", "--shuffle_data cannot be None"),
        ("--chat_template plain", "--chat_template is for a Hugging Face model"),
        ("stray", "'stray' belongs to no flag"),
    ],
)
def test_a_bad_flag_is_named(words, message):
    with pytest.raises(InputError) as error:
        parse_flags([*REQUIRED_FLAGS, *words.split()])
    assert message in str(error.value) and "\n" not in str(error.value)


def test_none_unsets_an_optional_flag_and_the_limits_have_two_names():
    words = "--model org/name --n_kv_head None --t_text 5 --max_completion_length 6 --master_port="
    config = parse_flags([*REQUIRED_FLAGS, *words.split()])
    assert (config.n_kv_head, config.master_port) == (None, 29500)
    assert (config.max_prompt_length, config.max_completion_length) == (5, 6)


def test_a_config_file_takes_the_same_names_and_flags_override_it(tmp_path):
    texts = {
        "run.toml": 'Block-Size = 14_080\r\nlearning_rate = 5e-6\r\ndtype = "BF16"',
        "run.yaml": "\ufeffblock_size: 14_080\nlearning_rate: 5e-6\nmax_iters: 1\ndtype: bf16",
    }
    for name, text in texts.items():
        (tmp_path / name).write_text(text)
        config = parse_flags([*REQUIRED_FLAGS, "--max_iters=7", "--config", str(tmp_path / name)])
        assert (config.block_size, config.learning_rate, config.max_iters) == (14080, 5e-6, 7)
        assert config.dtype == "bfloat16"
    (tmp_path / "run.yaml").write_text("model: Tiny\npreload_checkpoint:")
    config = parse_flags([*REQUIRED_FLAGS, "--config", str(tmp_path / "run.yaml")])
    assert config.model == "tiny" and "preload_checkpoint" not in config.model_fields_set
    (tmp_path / "run.yaml").write_text("max_iter: 3")
    with pytest.raises(InputError, match=r"run\.yaml: max_iter: did you mean --max_iters"):
        parse_flags([*REQUIRED_FLAGS, "--config", str(tmp_path / "run.yaml")])


def test_the_streams_weights_fall_from_the_second_to_the_last():
    words = "--train_filename a.bin --coarse_n_codebooks 3 --semantic_codebook_weight 4"
    config = parse_flags([*REQUIRED_FLAGS, *words.split(), "--last_codebook_weight=0.5"])
    assert config.stream_weights == pytest.approx([w / 6.25 for w in (4, 1, 0.75, 0.5)])


def test_the_last_spelling_of_a_flag_wins():
    words = "--max-prompt-length 1 --t-text=2 --t_audio 3 --max_completion_length 4 --compile"
    config = parse_flags([*words.split(), *REQUIRED_FLAGS])
    assert (config.max_prompt_length, config.max_completion_length, config.compile) == (2, 4, True)


def test_the_environment_sets_no_flag(monkeypatch):
    monkeypatch.setenv("seed", "7")
    monkeypatch.setenv("MASTER_ADDR", "localhost")
    assert parse_flags(REQUIRED_FLAGS).model_fields_set == {"out_dir", "train_filename"}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("run.yaml", "seed: 1".encode("utf-16"), "is not UTF-8: save the file as UTF-8"),
        ("run.toml", b"seed: 1", "is not valid TOML: .*line 1"),
        ("run.yaml", b"- seed", "must map names to values"),
    ],
)
def test_a_bad_config_file_is_named(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=f"{name} {message}"):
        parse_flags([*REQUIRED_FLAGS, f"--config={tmp_path / name}"])


def test_the_help_lists_every_flag_in_its_group(capsys):
    with pytest.raises(SystemExit) as stop:
        parse_flags(["--help"])
    assert stop.value.code == 0
    text = capsys.readouterr().out
    sections = {section.partition(":")[0]: section for section in text.split("\n\n")}
    listed = [
        name
        for title, group in FLAG_GROUPS.items()
        for name in group.model_fields
        if f"\n  --{name} " in sections[title]
    ]
    assert sorted(listed) == sorted(DPOConfig.model_fields)
