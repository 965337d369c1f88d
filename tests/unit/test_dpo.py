import codecs
import json
import os

import pytest
import torch

from elasticd.trainer.dpo import data, sample
from elasticd.trainer.dpo.config import InputError, parse
from elasticd.trainer.dpo.losses import Scores, pair_losses
from elasticd.trainer.dpo.model import GPT, Shape
from elasticd.trainer.dpo.report import Report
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


def read(tmp_path, content):
    (tmp_path / "pairs.jsonl").write_bytes(content)
    return data.read_pairs(tmp_path / "pairs.jsonl", block_size=16)


def test_a_file_from_windows_reads_like_a_clean_one(tmp_path):
    messy = f'{ROW}\r\n\r\n{ROW.replace("prompt", "Prompt")[:-1]}, "id": 1}}'
    expected = [data.Pair(b"p", "é".encode(), b"no")] * 2
    assert read(tmp_path, codecs.BOM_UTF8 + messy.encode()) == expected


def test_without_a_prompt_it_is_the_common_start(tmp_path):
    row = b'{"chosen": "sky: blue", "rejected": "sky: red"}'
    assert read(tmp_path, row) == [data.Pair(b"sky: ", b"blue", b"red")]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b"{oops", "not JSON"),
        (b"[1]", "not an object"),
        (b'{"prompt": "p", "chosen": "c"}', "rejected is missing"),
        (b'{"prompt": "p", "chosen": 1, "rejected": "r"}', "chosen must be a string"),
        (ROW.encode("latin-1"), "not UTF-8"),
        (ROW.replace("no", "n" * 15).encode(), "17 tokens, and --block_size is 16"),
    ],
)
def test_a_bad_row_is_named_by_its_line(tmp_path, line, message):
    with pytest.raises(InputError, match=f"pairs.jsonl, line 3: {message}"):
        read(tmp_path, ROW.encode() + b"\n\n" + line)


def test_only_the_completion_and_its_end_are_scored():
    batch = data.collate([data.Pair(b"pq", b"abc", b"x")], torch.device("cpu"))
    scored = [
        row[mask].tolist() for row, mask in zip(batch.targets, batch.in_completion, strict=True)
    ]
    assert scored == [[*b"abc", data.END], [*b"x", data.END]]
    assert batch.inputs[0].tolist() == [data.BEGIN, *b"pqabc"]


def test_the_model_cannot_see_ahead():
    model = GPT(Shape(10, n_layer=2, n_head=4, n_kv_head=2, d_head=4, rope_theta=100))
    first, second = model(torch.tensor([[1, 2, 3, 4], [1, 2, 9, 4]]))
    assert torch.allclose(first[:2], second[:2], atol=1e-6)
    assert not torch.allclose(first[3], second[3], atol=1e-6)


def test_the_shipped_data_is_what_the_generator_writes_and_is_held_out(tmp_path):
    sample.write(tmp_path)
    for file in (sample.TRAIN, sample.VAL):
        assert (tmp_path / file.name).read_bytes() == file.read_bytes()
    assert not set(data.read_pairs(sample.TRAIN, 64)) & set(data.read_pairs(sample.VAL, 64))


def test_the_generator_overwrites_only_its_own_data(tmp_path):
    (tmp_path / "train.jsonl").write_text(ROW)
    with pytest.raises(FileExistsError, match=r"it has another train\.jsonl"):
        sample.write(tmp_path)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"train.jsonl": ROW}
    for _ in range(2):
        sample.write(tmp_path / "new")


def test_a_torn_metrics_line_is_dropped(tmp_path):
    (tmp_path / "metrics.jsonl").write_text('{"step": 1}\n{"step": 2, "lo')
    Report(tmp_path, 100, is_writer=True).step({"step": 2})
    lines = (tmp_path / "metrics.jsonl").read_text().splitlines()
    assert [json.loads(line) for line in lines] == [{"step": 1}, {"step": 2}]


def test_the_final_model_is_as_readable_as_the_rest(tmp_path):
    umask = os.umask(0o027)
    try:
        Report(tmp_path, 1, is_writer=True).export({"weight": torch.ones(1)})
    finally:
        os.umask(umask)
    assert (tmp_path / "final" / "model.safetensors").stat().st_mode & 0o777 == 0o640
