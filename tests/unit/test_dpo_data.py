import csv
import gzip
import io
import json

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from elasticd.trainer.dpo import data, pack, rows, texts, token_pairs
from elasticd.trainer.dpo.errors import InputError
from elasticd.trainer.dpo.texts import ByteTokenizer

ROWS = [
    {"prompt": 'Say "é";\nthen, stop:', "chosen": " é", "rejected": " no"},
    {"prompt": "1+1", "chosen": "2", "rejected": "[3]"},
]
ROW = json.dumps(ROWS[1])
USER, YES, NO = (
    {"role": r, "content": c} for r, c in (("user", "q"), *(("assistant", c) for c in "yn"))
)


def as_csv(table, delimiter=","):
    writer = csv.DictWriter(text := io.StringIO(), table[0], delimiter=delimiter)
    writer.writeheader()
    writer.writerows(table)
    return text.getvalue()


def as_lines(table):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in table)


def as_parquet(table):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(table), file := io.BytesIO())
    return file.getvalue()


def prepare(folder, name, content, block=64, **limits):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    limits = data.Limits(block, **limits)
    return data.prepare_texts(folder / name, ByteTokenizer(), limits, folder / "cache")


def decoded(tokens):
    return "".join({256: "<", 257: ">"}.get(token, chr(token)) for token in tokens)


MESSY = [{"id": 7, **{f" {key.title()}": value for key, value in row.items()}} for row in ROWS]
FORMS = {
    "windows.jsonl": "\ufeff\r\n" + as_lines(MESSY).replace("\n", "\r\n\r\n"),
    "wide.jsonl": as_lines(ROWS).encode("utf-16"),
    "packed.jsonl.gz": gzip.compress(as_lines(ROWS).encode()),
    "array.json": "\ufeff" + json.dumps(MESSY, indent=2),
    "lines.json": as_lines(ROWS),
    "plain.csv": as_csv(ROWS),
    "excel.CSV": "\ufeffsep=;\r\n" + as_csv(MESSY, ";").replace(";\n", ";\r\n") + ";;;\r\n\r\n",
    "titled.tsv": "Pairs, as exported\n\n" + as_csv(MESSY, "\t"),
    "table.parquet": as_parquet(MESSY),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_of_a_file_gives_the_same_pairs(tmp_path, name):
    clean, other = (
        prepare(tmp_path, "clean.jsonl", as_lines(ROWS)),
        prepare(tmp_path, name, FORMS[name]),
    )
    assert (other.pairs, other.digest) == (2, clean.digest)


@given(st.lists(st.fixed_dictionaries({"prompt": st.text(), "id": st.integers() | st.none()})))
def test_an_array_reads_the_same_wherever_its_pieces_end(tmp_path_factory, table):
    path = tmp_path_factory.getbasetemp() / "pieces.json"
    path.write_text(json.dumps(table, indent=1))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(rows, "_PIECE_CHARS", 3)
        found = list(rows.read(path, ("prompt", "id")))
    assert found == [(2 + 4 * number, row) for number, row in enumerate(table)]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": [USER], "chosen": [YES], "rejected": [NO]},
        {"chosen": [USER, YES], "rejected": [USER, NO]},
        {"prompt": "q", "chosen": [USER, YES], "rejected": [USER, NO]},
        {"prompt": [USER], "chosen": [USER, YES], "rejected": [USER, NO]},
        {"prompt": "q", "chosen": [YES], "rejected": [NO]},
        {"prompt": [USER], "chosen": "y", "rejected": "n"},
    ],
)
def test_every_shape_of_a_conversation_gives_the_same_pair(tmp_path, row):
    assert [*map(decoded, texts.tokenise(row, ByteTokenizer()))] == [
        "<user: q\nassistant: ",
        "y>",
        "n>",
    ]
    cells = {key: v if isinstance(v, str) else json.dumps(v) for key, v in row.items()}
    forms = {"a.jsonl": as_lines([row]), "a.csv": as_csv([cells]), "a.parquet": as_parquet([row])}
    forms |= {"pandas.csv": as_csv([row]), "numpy.csv": as_csv([row]).replace("}, {", "}\n {")}
    assert len({prepare(tmp_path, *form).digest for form in forms.items()}) == 1


def test_without_a_prompt_it_is_the_common_start():
    tokens = texts.tokenise({"chosen": "sky: blue", "rejected": "sky: red"}, ByteTokenizer())
    assert [*map(decoded, tokens)] == ["<sky:", " blue>", " red>"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", f"{ROW}\n\n{{oops", "line 3: not JSON"),
        ("a.jsonl", f"{ROW}\n[1]", "line 2: not an object"),
        ("a.jsonl", '{"prompt": "p", "chosen": "c"}', "line 1: rejected is missing"),
        ("a.jsonl", ROW.replace('"2"', "2"), "line 1: chosen must be a string"),
        ("a.jsonl", ROW.replace("2", "\\ud800"), "line 1: chosen has half"),
        ("a.jsonl", ROW.replace('"2"', '[{"content": "x"}]'), "line 1: each message of chosen"),
        ("a.jsonl", as_lines(ROWS[::-1]).encode("latin-1"), "line 2: not UTF-8"),
        ("a.jsonl", "x" * (5 << 20), "line 1: over 4,194,304"),
        ("a.json", f'[{ROW},\n{{"prompt": "{"x" * (9 << 20)}"}}]', "line 2: over 4,194,304"),
        ("a.json", f"[{ROW},\n{{\n oops}}, {ROW}]", "line 3: not JSON"),
        ("a.json", f"[{ROW},\n{ROW}", "line 2: the array does not end"),
        ("a.csv", as_csv(ROWS) + "a,b,c,d", "line 5: 4 fields"),
        ("a.csv", as_csv(ROWS) + 'a,"b\n\n', "line 5: not CSV"),
        ("a.csv", as_csv([ROWS[1] | {"chosen": '[{"role": cut'}]), "line 2: not CSV"),
        ("a.parquet", as_parquet([ROWS[0], {"prompt": "p"}]), "row 2: chosen is missing"),
        ("a.parquet", as_parquet(ROWS)[:-9], "is damaged"),
        ("a.jsonl", "\n", "it has no rows"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 40 else "",
)
def test_a_bad_row_is_named_by_file_and_line(tmp_path, name, content, message):
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        prepare(tmp_path, name, content)


def test_useless_rows_are_dropped_and_counted_and_long_ones_cut(tmp_path):
    table = [
        ("p", "a", "a"),
        ("p" * 9, "a", "b"),
        ("p", "a" * 9, "a" * 10),
        ("pq", "abcdefgh", "x"),
    ]
    content = as_lines([dict(zip(texts.COLUMNS, row, strict=False)) for row in table * 2])
    summary = prepare(tmp_path, "a.jsonl", content, block=8)
    assert str(summary).split("; ")[1:] == [
        "2 cut to the limits",
        "dropped 2 with equal completions (the first at line 1)",
        "dropped 2 whose prompt alone fills --block_size (the first at line 2)",
        "dropped 2 that differ only beyond the limits (the first at line 3)",
    ]
    pairs = data.Pairs(summary, None)
    assert [decoded(part[:, 0]) for part in vars(pairs[1]).values()] == ["<pq", "abcde", "x>"]
    assert pairs.name([1]) == f"sample 1 ({tmp_path}/a.jsonl, line 8)"
    pairs = data.Pairs(prepare(tmp_path, "a.jsonl", content, prompt=1, completion=2), None)
    assert [decoded(part[:, 0]) for part in vars(pairs[1]).values()] == ["q", "ab", "x>"]


def test_it_tokenises_again_only_what_has_changed_or_is_damaged(tmp_path, monkeypatch):
    calls, tokenise = [], texts.tokenise
    monkeypatch.setattr(texts, "tokenise", lambda *args: calls.append(1) or tokenise(*args))
    first = prepare(tmp_path, "a.jsonl", ROW)
    assert (prepare(tmp_path, "b.jsonl", ROW).digest, len(calls)) == (first.digest, 1)
    assert prepare(tmp_path, "a.jsonl", ROW.replace("2", "4")).digest != first.digest
    (tmp_path / first.folder / "tokens").write_bytes(b"")
    assert (prepare(tmp_path, "a.jsonl", ROW), len(calls)) == (first, 3)


def open_tokens(folder, streams=2, row_length=None):
    info = token_pairs.read_info(folder / "t.json", row_length, None)
    store = token_pairs.Store(folder / "t.bin", info, streams)
    limits, cache = data.Limits(64), folder / "cache"
    summary = token_pairs.prepare(store, folder / "t.jsonl", folder / "t.json", limits, cache)
    return data.Pairs(summary, folder / "local", store.for_model)


@pytest.fixture
def packed(tmp_path):
    row = {"prompt": "hi", "chosen": [[1, 2, 3], [4, 5, 6]], "rejected": [[7, 8, 9]]}
    (tmp_path / "source.jsonl").write_text(as_lines([row, row]))
    assert pack.pack(tmp_path / "source.jsonl", str(tmp_path / "t"), 10, 5) == 2
    return tmp_path


def test_token_pairs_come_back_with_the_streams_that_are_modelled(packed):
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
        ("t.jsonl", b": 2", b": 9", "line 1: it needs a text, and a length from 0 to 5"),
        ("t.jsonl", b"hi", b"ho", "line 1: its partner at line 2 has another text"),
        ("t.json", b"[2, 3]", b"[2, 4]", "pair 2 must be two rows from 0 to 3"),
        ("t.json", b"]]}", b"]", "is not JSON"),
    ],
)
def test_the_three_files_are_checked_against_each_other(packed, name, old, new, message):
    (packed / name).write_bytes((packed / name).read_bytes().replace(old, new, 1))
    with pytest.raises(InputError, match=message):
        open_tokens(packed)
