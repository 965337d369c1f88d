"""File formats, and errors that name the file and the line."""

import bz2
import gzip
import json
import lzma

import pytest
from hypothesis import given
from hypothesis import strategies as st

from elasticd.trainer.dpo.data import readers
from elasticd.trainer.dpo.errors import InputError
from tests.unit.trainer.dpo.data.helpers import (
    ROW,
    ROWS,
    as_csv,
    as_lines,
    as_parquet,
    prepare,
)

MESSY = [{"id": 7, **{f" {key.title()}": value for key, value in row.items()}} for row in ROWS]
FORMS = {
    "windows.jsonl": "\ufeff\r\n" + as_lines(MESSY).replace("\n", "\r\n\r\n"),
    "concatenated.jsonl": "".join("\ufeff" + as_lines([row]) for row in ROWS),
    "packed.jsonl.gz": gzip.compress(as_lines(ROWS).encode()),
    "packed.jsonl.xz": lzma.compress(as_lines(ROWS).encode()),
    "packed.csv.bz2": bz2.compress(as_csv(ROWS).encode()),
    "array.json": "\ufeff" + json.dumps(MESSY, indent=2),
    "one-line.json": json.dumps([row | {"id": 10**30, "score": 0.5} for row in ROWS]),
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
def test_an_array_reads_the_same_wherever_its_chunks_end(tmp_path_factory, table):
    path = tmp_path_factory.getbasetemp() / "pieces.json"
    path.write_text(json.dumps(table, indent=1))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(readers, "_READ_CHUNK_CHARS", 3)
        found = list(readers.read_rows(path, ("prompt", "id")))
    assert found == [(2 + 4 * number, row) for number, row in enumerate(table)]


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
        ("a.jsonl", "x" * (5 << 20), "line 1: the row has over 4,194,304"),
        (
            "a.json",
            f'[{ROW},\n{{"prompt": "{"x" * (9 << 20)}"}}]',
            "line 2: the row has over 4,194,304",
        ),
        ("a.json", f"[{ROW},\n{{\n oops}}, {ROW}]", "line 3: not JSON"),
        ("a.json", f"[{ROW},\n{ROW}", "line 2: not JSON.*the file is complete"),
        ("a.json", f'[1, "{"x" * (1 << 17)}"]', "line 1: not an object"),
        ("a.json", f"[{ROW},\n[1]]", "line 2: not an object"),
        ("a.json", f'[{ROW},\n{{"prompt": NaN}}]', "line 2: not JSON.*no NaN"),
        ("a.json", "[" + ROW.replace("2", "\\ud800") + "]", "line 1: chosen has half"),
        ("a.jsonl", f"{ROW}\r\n".encode() * 999 + b"\xe9", "line 1000: not UTF-8"),
        ("a.jsonl", ROW.encode("utf-16"), "is UTF-16 text: save it as UTF-8"),
        ("a.csv.gz", gzip.compress(as_csv(ROWS).encode("utf-16")), "is UTF-16 text"),
        ("a.jsonl", gzip.compress(ROW.encode()), "is compressed: end its name with"),
        ("a.jsonl.gz", ROW, "Not a gzipped file"),
        ("a.csv", as_csv(ROWS) + "a,b,c,d", "line 5: 4 fields"),
        ("a.csv", as_csv(ROWS) + 'a,"b\n\n', "line 5: not CSV"),
        ("a.csv", as_csv([ROWS[1] | {"chosen": '[{"role": cut'}]), "line 2: chosen has a conv"),
        ("a.csv", "question, chosen, rejected\nq, y, n", "line 2: a space follows each"),
        (
            "a.csv",
            'prompt,chosen,rejected\n"It is", "blue", "red"',
            "line 2: there is a space between",
        ),
        ("a.csv", 'prompt, chosen, rejected\n"It is", "blue", "red"', "line 2: a space follows"),
        ("a.tsv", 'prompt\tchosen\trejected\np\ta\t"b\nq\tc\td"', "line 2: a quote joins 2 lines"),
        ("a.tsv", 'prompt\tchosen\trejected\np\t"Yes," she said\tno', "line 2: not CSV.*double"),
        ("a.jsonl", "version https://git-lfs.github.com/spec/v1\n", "is a Git LFS pointer"),
        ("a.jsonl.zst", b"\x28\xb5\x2f\xfd", "is compressed with zstd"),
        ("a.jsonl.xz", lzma.compress(ROW.encode())[:-20], "is corrupt"),
        ("a.parquet", as_parquet([ROWS[0], {"prompt": "p"}]), "row 2: chosen is missing"),
        ("a.parquet", as_parquet(ROWS)[:-9], "is corrupt"),
        ("a.jsonl", "\n", "it has no rows"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 40 else "",
)
@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
def test_a_bad_row_is_named_by_file_and_line(tmp_path, name, content, message):
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        prepare(tmp_path, name, content)
