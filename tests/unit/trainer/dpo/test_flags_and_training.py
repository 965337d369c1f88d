import io
import json
import os

import pytest
import torch

from elasticd.trainer.dpo import files, sample
from elasticd.trainer.dpo.data.splits import SampleOrder
from elasticd.trainer.dpo.distributed import DistributedContext
from elasticd.trainer.dpo.errors import InputError, RunError
from elasticd.trainer.dpo.flags import parse_flags
from elasticd.trainer.dpo.models import weight_files
from elasticd.trainer.dpo.training.losses import PairScores, pair_losses
from elasticd.trainer.dpo.training.metrics import MetricsLogger, time
from elasticd.trainer.dpo.training.run_signature import RunSignature, TrainingSchedule

REQUIRED = ["--out_dir", "out", "--train_filename", "pairs.jsonl"]
ROW = '{"prompt": "p", "chosen": "é", "rejected": "no"}'


@pytest.mark.parametrize(
    ("kind", "beta", "smoothing", "expected"),
    [
        ("dpo", 0.1, 0, 0.554355),
        ("dpo", 0.1, 0.1, 0.584355),
        ("robust", 0.1, 0.1, 0.516855),
        ("ipo", 0.1, 0, 16),
        ("ipo", 20, 0, 0.950625),
        ("ipo_sum", 0.1, 0, 4),
        ("ipo_sum", 20, 0, 8.850625),
    ],
)
def test_losses(kind, beta, smoothing, expected):
    policy, reference = torch.tensor([[-3.0], [-8.0]]), torch.tensor([[-5.0], [-7.0]])
    scores = PairScores(policy, reference, lengths=torch.tensor([[4], [2]]))
    assert pair_losses(scores, kind, beta, smoothing).item() == pytest.approx(expected, abs=2e-6)


def test_flags_take_nanogpts_spellings():
    words = (
        "--block_size=14_080 --learning-rate 5e-6 --do_ipo=True --shuffle_data False --model tiny"
    )
    config = parse_flags([*REQUIRED, *words.split()])
    assert (config.block_size, config.learning_rate, config.n_layer) == (14080, 5e-6, 2)
    assert (config.effective_loss_type, config.shuffle_data) == ("ipo", False)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--max_iter 3", "did you mean --max_iters?"),
        ("--max_iters many", "--max_iters many: it should be a valid integer"),
        ("--global_batch_size 0", "--global_batch_size 0: it should be greater"),
        ("--learning_rate nan", "--learning_rate nan"),
        ("--seed", "--seed needs a value"),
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
    with pytest.raises(InputError) as refusal:
        parse_flags([*REQUIRED, *words.split()])
    assert message in str(refusal.value)


def test_none_unsets_an_optional_flag_and_the_limits_have_two_names():
    words = "--model org/name --n_kv_head None --t_text 5 --max_completion_length 6 --master_port="
    config = parse_flags([*REQUIRED, *words.split()])
    assert (config.n_kv_head, config.master_port) == (None, 29500)
    assert (config.max_prompt_length, config.max_completion_length) == (5, 6)


def test_the_rate_warms_up_and_decays():
    schedule = TrainingSchedule(
        learning_rate=1, min_lr=0.2, warmup_iters=4, grad_clip=1, max_iters=104
    )
    rates = [schedule.learning_rate_at(step) for step in (1, 4, 5, 55, 104)]
    assert rates == pytest.approx([0.25, 1, 1, 0.6, 0.2], abs=1e-3)


def test_a_config_file_takes_the_same_names_and_flags_override_it(tmp_path):
    texts = {
        "run.toml": 'Block-Size = 14_080\r\nlearning_rate = 5e-6\r\ndtype = "BF16"',
        "run.yaml": "\ufeffblock_size: 14_080\nlearning_rate: 5e-6\nmax_iters: 1\ndtype: bf16",
    }
    for name, text in texts.items():
        (tmp_path / name).write_text(text)
        config = parse_flags([*REQUIRED, "--max_iters=7", "--config", str(tmp_path / name)])
        assert (config.block_size, config.learning_rate, config.max_iters) == (14080, 5e-6, 7)
        assert config.dtype == "bfloat16"
    (tmp_path / "run.yaml").write_text("model: Tiny\npreload_checkpoint:")
    config = parse_flags([*REQUIRED, "--config", str(tmp_path / "run.yaml")])
    assert config.model == "tiny" and "preload_checkpoint" not in config.model_fields_set
    (tmp_path / "run.yaml").write_text("max_iter: 3")
    with pytest.raises(InputError, match=r"run\.yaml: max_iter: did you mean --max_iters"):
        parse_flags([*REQUIRED, "--config", str(tmp_path / "run.yaml")])


def test_the_streams_weights_fall_from_the_second_to_the_last():
    words = "--train_filename a.bin --coarse_n_codebooks 3 --semantic_codebook_weight 4"
    config = parse_flags([*REQUIRED, *words.split(), "--last_codebook_weight=0.5"])
    assert config.stream_weights == pytest.approx([w / 6.25 for w in (4, 1, 0.75, 0.5)])


def test_a_local_shuffle_keeps_each_row_in_its_block():
    order = SampleOrder(
        parse_flags([*REQUIRED, "--shuffle_data=False", "--local_shuffle_data"]), 1500, 10
    )
    first, second = ([order.sample_at(epoch * 1500 + n) for n in range(1500)] for epoch in (0, 1))
    for epoch in (first, second):
        assert (sorted(epoch[:1024]), sorted(epoch[1024:])) == (
            [*range(1024)],
            [*range(1024, 1500)],
        )
    assert sorted(first) != first != second


def recipe(words, saved=None):
    result = RunSignature(parse_flags([*REQUIRED, *words.split()]), {})
    if saved:
        result.load_state_dict(saved)
    return result


def test_the_first_world_size_fixes_the_global_batch():
    first = recipe("--batch_size 2 --gradient_accumulation_steps 3")
    first.global_batch_size = 24
    saved = first.state_dict()
    for words in ("--batch_size 1 --gradient_accumulation_steps 6", "--global_batch_size 24", ""):
        assert recipe(words, saved).global_batch_size == 24
    with pytest.raises(
        ValueError, match=r"dpo_beta was 0\.1 and is now 0\.2, .* was 6 and is now 2"
    ):
        recipe("--batch_size 2 --dpo_beta 0.2", saved)


def test_a_resume_may_lower_the_batch_size_to_save_memory():
    assert recipe("--batch_size 2", recipe("").state_dict()).global_batch_size == 12


@pytest.mark.parametrize(
    ("words", "rate", "steps"),
    [
        ("--model org/name", 1e-6, 84),
        ("--preload_checkpoint base.pt --global_batch_size 100", 1e-6, 10),
        ("--model tiny", 1e-3, 100),
    ],
)
def test_a_pretrained_model_takes_one_epoch_at_a_low_rate(words, rate, steps):
    schedule = recipe(words).build_schedule(pairs=1000)
    assert (schedule.learning_rate, schedule.max_iters) == (rate, steps)


def test_a_resume_keeps_the_optimizers_settings_unless_a_change_is_allowed():
    saved = recipe("--learning_rate 3e-6 --grad_clip 0.5 --max_iters 7").state_dict()
    assert recipe("", saved).build_schedule(1000) == TrainingSchedule(3e-6, 0, 10, 0.5, 7)
    with pytest.raises(ValueError, match=r"learning_rate was 3e-06 and is now 5e-07 \(--allow"):
        recipe("--learning_rate 5e-7", saved)
    changed = recipe("--learning_rate 5e-7 --max_iters 9 --allow_optimizer_change", saved)
    assert recipe("", changed.state_dict()).build_schedule(1000) == TrainingSchedule(
        5e-7, 0, 10, 0.5, 9
    )


@pytest.mark.parametrize(
    ("words", "rate", "steps"),
    [
        ("--model org/name", 1e-4, 100),
        ("--model tiny", 1e-3, 100),
        ("--model org/name --learning_rate 2e-5 --max_iters 300", 2e-5, 300),
    ],
)
def test_a_recipe_of_format_1_keeps_the_defaults_of_its_release(words, rate, steps):
    saved = {
        "settings": {"training_data": "24 pairs with checksum 1", "seed": 0, "loss_type": "dpo"},
        "pairs_a_rank": None,
        "global_batch_size": 12,
        "first_weights": "0123456789abcdef",
        "is_packed": False,
    }
    migrated = recipe(words, recipe(words, saved).state_dict())
    assert migrated.build_schedule(24) == TrainingSchedule(rate, 0, 10, 1, steps)
    assert (migrated.first_weights, migrated.is_packed) == ("0123456789abcdef", False)


@pytest.mark.parametrize("variable", ["SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE"])
def test_several_tasks_without_a_process_group_are_refused(monkeypatch, variable):
    monkeypatch.setenv(variable, "2")
    with pytest.raises(InputError, match="each task would train alone"):
        DistributedContext(parse_flags(REQUIRED))


def test_only_the_models_own_weight_files_count(tmp_path):
    def names():
        return [path.name for path in weight_files.preload_files(tmp_path)]

    shards = [f"model-0000{number}-of-00002.safetensors" for number in (1, 2)]
    for name in shards:
        (tmp_path / name).touch()
    assert names() == shards
    (tmp_path / "model_ema.safetensors").touch()
    with pytest.raises(InputError, match="several sets of weights"):
        names()
    index = {"weight_map": dict(zip("ab", shards, strict=True))}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    assert names() == shards
    (tmp_path / "model.safetensors").touch()
    assert names() == ["model.safetensors"]


def test_local_copies_are_private_and_an_open_folder_is_not_trusted(tmp_path):
    (source := tmp_path / "weights").write_text("ours")
    copy = files.copy_to_local_cache(source, tmp_path)
    private = copy.parent.parent
    assert (copy.read_text(), private.stat().st_mode & 0o777) == ("ours", 0o700)
    private.chmod(0o777)
    with pytest.raises(InputError, match="is not your private folder"):
        files.copy_to_local_cache(source, tmp_path)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a folder away")
@pytest.mark.parametrize("foreign", [".", "elasticd-0"])
def test_another_users_folder_for_local_copies_is_refused(tmp_path, foreign):
    (source := tmp_path / "weights").write_text("ours")
    files.copy_to_local_cache(source, tmp_path / "local")
    os.chown(tmp_path / "local" / foreign, 12345, 12345)
    with pytest.raises(InputError, match="give --local_cache_dir a folder of your own"):
        files.copy_to_local_cache(source, tmp_path / "local")


def test_the_shipped_data_is_what_the_generator_writes_and_is_held_out(tmp_path):
    sample.write_sample_data(tmp_path)
    for file in (sample.TRAIN_FILE, sample.VAL_FILE):
        assert (tmp_path / file.name).read_bytes() == file.read_bytes()
    assert not {*sample.TRAIN_FILE.read_text().splitlines()} & {
        *sample.VAL_FILE.read_text().splitlines()
    }


def test_the_generator_overwrites_only_its_own_data(tmp_path):
    (tmp_path / "train.jsonl").write_text(ROW)
    with pytest.raises(FileExistsError, match=r"it has another train\.jsonl"):
        sample.write_sample_data(tmp_path)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"train.jsonl": ROW}
    for _ in range(2):
        sample.write_sample_data(tmp_path / "new")


def test_any_text_can_be_shown_in_an_ascii_locale(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.stdout", output := io.TextIOWrapper(io.BytesIO(), "ascii"))
    MetricsLogger(parse_flags([*REQUIRED, "--out_dir", str(tmp_path)]), is_writer=True).log("é")
    assert output.buffer.getvalue() == b"\\xe9\n"


def test_a_torn_metrics_line_is_dropped(tmp_path):
    (tmp_path / "metrics.jsonl").write_text('{"step": 1}\n{"step": 2, "lo')
    with MetricsLogger(parse_flags([*REQUIRED, "--out_dir", str(tmp_path)]), is_writer=True) as own:
        own.start(1, 2, {})
    assert (tmp_path / "metrics.jsonl").read_text() == '{"step": 1}\n'


def test_a_metrics_line_outlasts_a_brief_storage_error(tmp_path, monkeypatch):
    own = MetricsLogger(parse_flags([*REQUIRED, "--out_dir", str(tmp_path)]), is_writer=True)
    metrics = {"loss": 1, "rewards/accuracies": 1, "rewards/margins": 1}
    (obstacle := tmp_path / "eval.jsonl").mkdir()
    monkeypatch.setattr(time, "sleep", lambda _: None)
    with pytest.raises(RunError, match=r"cannot write .*eval\.jsonl"):
        own.log_evaluation(1, metrics)
    monkeypatch.setattr(time, "sleep", lambda _: obstacle.rmdir())
    own.log_evaluation(2, metrics)
    assert json.loads(obstacle.read_text())["step"] == 2
