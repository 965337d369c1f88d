"""The generated sample data set."""

import pytest

from elasticd.trainer.dpo import sample

ROW = '{"prompt": "p", "chosen": "é", "rejected": "no"}'


def test_the_shipped_data_is_what_the_generator_writes_and_is_held_out(tmp_path):
    sample.write_sample_data(tmp_path)
    for file in (sample.TRAIN_FILE, sample.VAL_FILE):
        assert (tmp_path / file.name).read_bytes() == file.read_bytes()
    assert not {*sample.TRAIN_FILE.read_text().splitlines()} & {
        *sample.VAL_FILE.read_text().splitlines()
    }


def test_the_generator_overwrites_only_its_own_data(tmp_path):
    (tmp_path / "train.jsonl").write_text(ROW)
    with pytest.raises(FileExistsError, match=r"it has a different train\.jsonl"):
        sample.write_sample_data(tmp_path)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"train.jsonl": ROW}
    for _ in range(2):
        sample.write_sample_data(tmp_path / "new")
