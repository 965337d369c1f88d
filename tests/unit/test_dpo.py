import pytest
import torch

from elasticd.trainer.dpo import sample
from elasticd.trainer.dpo.errors import InputError
from elasticd.trainer.dpo.flags import parse
from elasticd.trainer.dpo.losses import Scores, pair_losses
from elasticd.trainer.dpo.recipe import Recipe
from elasticd.trainer.dpo.report import Report
from elasticd.trainer.dpo.splits import Order
from elasticd.trainer.dpo.train import learning_rate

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
    scores = Scores(policy, reference, lengths=torch.tensor([[4], [2]]))
    assert pair_losses(scores, kind, beta, smoothing).item() == pytest.approx(expected, abs=2e-6)


def test_flags_take_nanogpts_spellings():
    words = (
        "--block_size=14_080 --learning-rate 5e-6 --do_ipo=True --shuffle_data False --model tiny"
    )
    config = parse([*REQUIRED, *words.split()])
    assert (config.block_size, config.learning_rate, config.n_layer) == (14080, 5e-6, 2)
    assert (config.loss, config.shuffle_data) == ("ipo", False)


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
        ("stray", "'stray' belongs to no flag"),
    ],
)
def test_a_bad_flag_is_named(words, message):
    with pytest.raises(InputError) as refusal:
        parse([*REQUIRED, *words.split()])
    assert message in str(refusal.value)


def test_the_rate_warms_up_and_decays():
    config = parse(
        [*REQUIRED, "--learning_rate=1", "--min_lr=0.2", "--warmup_iters=4", "--max_iters=104"]
    )
    rates = [learning_rate(config, step) for step in (1, 4, 5, 55, 104)]
    assert rates == pytest.approx([0.25, 1, 1, 0.6, 0.2], abs=1e-3)


def test_a_config_file_takes_the_same_names_and_flags_override_it(tmp_path):
    texts = {
        "run.toml": 'Block-Size = 14_080\r\nlearning_rate = 5e-6\r\ndtype = "BF16"',
        "run.yaml": "\ufeffblock_size: 14_080\nlearning_rate: 5e-6\nmax_iters: 1\ndtype: bf16",
    }
    for name, text in texts.items():
        (tmp_path / name).write_text(text)
        config = parse([*REQUIRED, "--max_iters=7", "--config", str(tmp_path / name)])
        assert (config.block_size, config.learning_rate, config.max_iters) == (14080, 5e-6, 7)
        assert config.dtype == "bfloat16"
    (tmp_path / "run.yaml").write_text("max_iter: 3")
    with pytest.raises(InputError, match=r"run\.yaml: max_iter: did you mean --max_iters"):
        parse([*REQUIRED, "--config", str(tmp_path / "run.yaml")])


def test_the_streams_weights_fall_from_the_second_to_the_last():
    words = "--train_filename a.bin --coarse_n_codebooks 3 --semantic_codebook_weight 4"
    config = parse([*REQUIRED, *words.split(), "--last_codebook_weight=0.5"])
    assert config.stream_weights == pytest.approx([w / 6.25 for w in (4, 1, 0.75, 0.5)])


def test_a_local_shuffle_keeps_each_row_in_its_block():
    order = Order(parse([*REQUIRED, "--shuffle_data=False", "--local_shuffle_data"]), 1500, 10)
    first, second = ([order.at(epoch * 1500 + n) for n in range(1500)] for epoch in (0, 1))
    for epoch in (first, second):
        assert (sorted(epoch[:1024]), sorted(epoch[1024:])) == (
            [*range(1024)],
            [*range(1024, 1500)],
        )
    assert sorted(first) != first != second


def test_the_first_world_size_fixes_the_global_batch():
    def recipe(world_size, words):
        return Recipe(parse([*REQUIRED, *words.split()]), world_size)

    saved = recipe(4, "--batch_size 2 --gradient_accumulation_steps 3").state_dict()
    for words in ("--batch_size 1 --gradient_accumulation_steps 6", "--global_batch_size 24"):
        (resumed := recipe(3, words)).load_state_dict(saved)
        assert resumed.global_batch_size == 24
    with pytest.raises(
        ValueError, match=r"dpo_beta was 0\.1 and is now 0\.2, .* was 6 and is now 2"
    ):
        recipe(4, "--batch_size 2 --dpo_beta 0.2").load_state_dict(saved)


def test_the_shipped_data_is_what_the_generator_writes_and_is_held_out(tmp_path):
    sample.write(tmp_path)
    for file in (sample.TRAIN, sample.VAL):
        assert (tmp_path / file.name).read_bytes() == file.read_bytes()
    assert not {*sample.TRAIN.read_text().splitlines()} & {*sample.VAL.read_text().splitlines()}


def test_the_generator_overwrites_only_its_own_data(tmp_path):
    (tmp_path / "train.jsonl").write_text(ROW)
    with pytest.raises(FileExistsError, match=r"it has another train\.jsonl"):
        sample.write(tmp_path)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"train.jsonl": ROW}
    for _ in range(2):
        sample.write(tmp_path / "new")


def test_a_torn_metrics_line_is_dropped(tmp_path):
    (tmp_path / "metrics.jsonl").write_text('{"step": 1}\n{"step": 2, "lo')
    Report(parse([*REQUIRED, "--out_dir", str(tmp_path)]), is_writer=True)
    assert (tmp_path / "metrics.jsonl").read_text() == '{"step": 1}\n'
