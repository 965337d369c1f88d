"""Token pairs: writing the three files, and reading them back."""

import numpy as np
import pytest

from elasticd.trainer.dpo import pack
from elasticd.trainer.dpo.data import dataset, pretokenized
from elasticd.trainer.dpo.errors import InputError
from tests.unit.trainer.dpo.data.helpers import as_lines, decoded


def open_tokens(directory, streams=2, row_length=None):
    info = pretokenized.read_info(directory / "t.json", row_length, None)
    token_file = pretokenized.TokenFile(directory / "t.bin", info, streams)
    limits, cache = dataset.LengthLimits(64), directory / "cache"
    summary = pretokenized.build_cache(
        token_file, directory / "t.jsonl", directory / "t.json", limits, cache
    )
    return dataset.PairDataset(summary, directory / "local", token_file.read_model_tokens)


@pytest.fixture
def packed(tmp_path):
    row = {"prompt": "hi", "chosen": [[1, 2, 3], [4, 5, 6]], "rejected": [[7, 8, 9]]}
    (tmp_path / "source.jsonl").write_text(as_lines([row, row]))
    assert pack.pack_pairs(tmp_path / "source.jsonl", str(tmp_path / "t"), 10, 5) == 2
    return tmp_path


def test_token_pairs_come_back_with_the_streams_that_are_modeled(packed):
    assert np.fromfile(packed / "t.bin", "uint16").reshape(4, 5, 3)[1, 0].tolist() == [7, 8, 9]
    pair = open_tokens(packed)[1]
    assert decoded(pair.prompt[:, 0]) == "<hi"
    assert (pair.chosen.tolist(), pair.rejected.tolist()) == ([[259, 3], [262, 6]], [[265, 9]])
    with pytest.raises(InputError, match=r"--t_data_memmap is 6, but .* has row_length 5"):
        open_tokens(packed, row_length=6)


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("t.bin", b"\0\0\0\0", b"", "has 116 bytes, but the 4 rows"),
        ("t.bin", b"\7\0", b"\77\0", "line 2: row 1 of .* outside the vocabulary"),
        ("t.jsonl", b": 2", b": 9", "line 1: the row needs a text, and a length from 0 to 5"),
        ("t.jsonl", b"hi", b"ho", "line 1: the paired row at line 2 has a different text"),
        ("t.json", b"[2, 3]", b"[2, 4]", "pair 2 must be two rows from 0 to 3"),
        ("t.json", b"]]}", b"]", "line 1: not JSON"),
    ],
)
def test_the_three_files_are_checked_against_each_other(packed, name, old, new, message):
    (packed / name).write_bytes((packed / name).read_bytes().replace(old, new, 1))
    with pytest.raises(InputError, match=message):
        open_tokens(packed)


def test_an_info_file_may_have_a_byte_order_mark(packed):
    (packed / "t.json").write_text((packed / "t.json").read_text(), "utf-8-sig")
    assert len(open_tokens(packed)) == 2
