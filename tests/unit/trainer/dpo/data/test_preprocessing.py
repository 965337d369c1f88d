import bz2
import csv
import gzip
import io
import json
import lzma

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from elasticd.trainer.dpo import pack
from elasticd.trainer.dpo.collectives import StartupCollectives
from elasticd.trainer.dpo.data import dataset, pretokenized, readers, text_pairs, tokenization
from elasticd.trainer.dpo.data.tokenization import ByteTokenizer
from elasticd.trainer.dpo.errors import InputError
from tests import tiny_models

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


def prepare(folder, name, content, block=64, tokenizer=None, ignored=(), chat=False, **limits):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    limits, tokenizer = dataset.LengthLimits(block, **limits), tokenizer or ByteTokenizer()
    source = text_pairs.TextPairFile(folder / name, tokenizer, limits, ignored, chat)
    return text_pairs.build_cache(source, folder / "cache", folder / "work", StartupCollectives())


def read_back(folder, table, tokenizer=None, **options):
    """Returns the prompt and the completions of each pair, as the model gets them."""
    summary = prepare(folder, "table.jsonl", as_lines(table), 256, tokenizer, **options)
    decode = tokenizer.decode if tokenizer else decoded
    return [
        [decode(part[:, 0].tolist()) for part in p.segments]
        for p in dataset.PairDataset(summary, None)
    ]


def decoded(tokens):
    return "".join({256: "<", 257: ">"}.get(token, chr(token)) for token in tokens)


MESSY = [{"id": 7, **{f" {key.title()}": value for key, value in row.items()}} for row in ROWS]
FORMS = {
    "windows.jsonl": "\ufeff\r\n" + as_lines(MESSY).replace("\n", "\r\n\r\n"),
    "wide.jsonl": as_lines(ROWS).encode("utf-16"),
    "packed.jsonl.gz": gzip.compress(as_lines(ROWS).encode()),
    "packed.jsonl.xz": lzma.compress(as_lines(ROWS).encode()),
    "packed.csv.bz2": bz2.compress(as_csv(ROWS).encode()),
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
        patch.setattr(readers, "_READ_CHUNK_CHARS", 3)
        found = list(readers.read_rows(path, ("prompt", "id")))
    assert found == [(2 + 4 * number, row) for number, row in enumerate(table)]


SYSTEM = {"role": "system", "content": "s"}
ANSWERS = {"chosen": "y", "rejected": "n"}
ANSWER_TURNS = {"chosen": [YES], "rejected": [NO]}
WHOLE = {"chosen": [USER, YES], "rejected": [USER, NO]}
WHOLE_WITH_SYSTEM = {"chosen": [SYSTEM, USER, YES], "rejected": [SYSTEM, USER, NO]}
HUMAN, GPT_YES, GPT_NO = (
    {"from": speaker, "value": text}
    for speaker, text in (("human", "q"), ("gpt", "y"), ("gpt", "n"))
)
LAYOUTS = {
    "user: q": [
        {"prompt": [USER], **ANSWER_TURNS},
        WHOLE,
        {"prompt": "q", **WHOLE},
        {"prompt": "q", "messages": [USER, YES], **WHOLE},
        {"prompt": [USER], **WHOLE},
        {"prompt": "q", **ANSWER_TURNS},
        {"prompt": [USER], **ANSWERS},
        {"question": "q", "system": "", **ANSWERS},
        {"instruction": "q", "input": "", "history": [], **ANSWERS},
        {"messages": [USER], "chosen": YES, "rejected": NO},
        {"conversations": [HUMAN], "chosen": GPT_YES, "rejected": GPT_NO},
        {"chosen": [HUMAN, GPT_YES], "rejected": [HUMAN, GPT_NO]},
        {
            "prompt": [{"id": 1, **USER}],
            "chosen": [{"id": 2, **YES}],
            "rejected": [{"id": 3, **NO}],
        },
    ],
    "system: s\nuser: q": [
        {"system": "s", "question": "q", **ANSWERS},
        {"system": "s", "input": "q", **ANSWERS},
        {"system": "s", "prompt": "q", **ANSWERS},
        {"system": "s", "conversations": [HUMAN], **ANSWERS},
        {"system": "s", **WHOLE},
        {"system": "s", "prompt": "q", **WHOLE_WITH_SYSTEM},
        {"prompt": [SYSTEM, USER], **WHOLE},
        {"prompt": [USER], **WHOLE_WITH_SYSTEM},
        {"prompt": "q", "chosen": [SYSTEM, YES], "rejected": [SYSTEM, NO]},
    ],
    "user: q\ni": [
        {"instruction": "q", "input": "i", **ANSWERS},
        {"prompt": "q", "input": "i", **ANSWERS},
    ],
    "system: s\nuser: a\nassistant: b\nuser: q": [
        {"system": "s", "history": [["a", "b"]], "instruction": "q", **ANSWERS},
    ],
}


@pytest.mark.parametrize(
    ("prompt", "row"), [(prompt, row) for prompt, table in LAYOUTS.items() for row in table]
)
def test_every_layout_gives_the_same_pair_in_every_format(tmp_path, prompt, row):
    assert read_back(tmp_path, [row]) == [[f"<{prompt}\nassistant: ", "y>", "n>"]]
    cells = {key: v if isinstance(v, str) else json.dumps(v) for key, v in row.items()}
    forms = {"a.jsonl": as_lines([row]), "a.csv": as_csv([cells]), "a.parquet": as_parquet([row])}
    forms |= {"pandas.csv": as_csv([row]), "numpy.csv": as_csv([row]).replace("}, {", "}\n {")}
    forms |= {"a.tsv": as_csv([cells], "\t"), "cells.jsonl": as_lines([cells])}
    assert len({prepare(tmp_path, *form).digest for form in forms.items()}) == 1


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"task": "q", **ANSWERS}, r"there is no prompt.*ignored columns: 'task'"),
        ({"task": "q", "system": "s", **ANSWER_TURNS}, r"there is no prompt.*'task'"),
        ({"question": "", "system": "s", **ANSWERS}, "there is no prompt"),
        ({"question": "q", "context": "c", **ANSWERS}, "give --ignore_columns context"),
        ({"prompt": "p", "question": "q", **ANSWERS}, "give --ignore_columns question"),
        ({"system": "other", **WHOLE_WITH_SYSTEM}, "give --ignore_columns system"),
        ({"prompt": "q", "images": ["a.png"], **ANSWERS}, "takes only text"),
        ({"prompt": "other", **WHOLE}, "another user's turn than the prompt"),
        ({"prompt": "q", "chosen": [USER], "rejected": [NO]}, "with a turn of 'user'"),
        ({"conversations": [HUMAN, GPT_YES], **ANSWERS}, "ends with an answer"),
        ({"conversations": [HUMAN, {"from": "observation", "value": "o"}], **ANSWERS}, "'observ"),
        ({"prompt": [{"speaker": "Ann", "text": "q"}], **ANSWERS}, "one has 'speaker', 'text'"),
        ({"prompt": "q", "good": "y", "rejected": "n"}, "chosen is missing.*'good'"),
    ],
)
@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
def test_another_layout_is_refused_by_name(tmp_path, row, message, suffix):
    write = {"jsonl": as_lines, "csv": as_csv, "parquet": as_parquet}[suffix]
    with pytest.raises(InputError, match=message):
        prepare(tmp_path, f"a.{suffix}", write([row]))


def test_an_answer_that_is_json_stays_text(tmp_path):
    row = {"prompt": "p", "chosen": '[{"from": "Oslo", "to": "Rome"}]', "rejected": '{"role": 1}'}
    assert read_back(tmp_path, [row]) == [["<p", f"{row['chosen']}>", f"{row['rejected']}>"]]


def test_rows_with_and_without_a_system_prompt_are_formatted_alike(tmp_path):
    table = [{"prompt": "q", **ANSWERS}, {"system": "Be brief.", "prompt": "q", **ANSWERS}]
    prompts = [pair[0] for pair in read_back(tmp_path, table)]
    assert prompts == ["<user: q\nassistant: ", "<system: Be brief.\nuser: q\nassistant: "]
    assert [pair[0] for pair in read_back(tmp_path, table, ignored=("system",))] == ["<q", "<q"]


def test_without_a_prompt_it_is_the_common_start(tmp_path):
    table = [{"chosen": "sky: blue", "rejected": "sky: red"}]
    assert read_back(tmp_path, table) == [["<sky:", " blue>", " red>"]]


def test_answers_that_share_only_a_word_are_no_prompt(tmp_path):
    short = {"task": "Name a fruit.", "chosen": "A pear.", "rejected": "A stone."}
    long = {"chosen": "The sky is blue.", "rejected": "The sky is green."}
    prepare(tmp_path, "a.jsonl", as_lines([short, long, long])).validate(0.1)
    summary = prepare(tmp_path, "a.jsonl", as_lines([short, short, long]))
    assert str(summary).endswith("ignored columns: 'task'")
    with pytest.raises(InputError, match=r"2 of 3 rows have no prompt.*'task'"):
        summary.validate(0.1)
    prepare(tmp_path, "a.jsonl", as_lines([short]), ignored=("task",)).validate(0.1)


def test_a_file_may_have_no_prompts_at_all_but_no_row_may_lack_one(tmp_path):
    assert read_back(tmp_path, [ANSWERS]) == [["<", "y>", "n>"]]
    assert "1 with no prompt" in str(prepare(tmp_path, "a.jsonl", as_lines([ANSWERS])))
    with pytest.raises(InputError, match="line 2: there is no prompt, although other rows have"):
        read_back(tmp_path, [{"prompt": "q", **ANSWERS}, {"prompt": "", **ANSWERS}])


def hugging_face_tokenizer(folder, chat_template=None, **options):
    from elasticd.trainer.dpo.models import huggingface

    return huggingface.HuggingFaceTokenizer(
        tiny_models.make_tokenizer(folder, **options), chat_template
    )


@pytest.mark.parametrize("adds", ["<s> $A", "<s> $A </s>"])
def test_text_has_one_start_token_and_one_end_token(tmp_path, adds):
    table = [
        {"prompt": "q", **ANSWERS},
        {"prompt": "<s>q", "chosen": "y</s>", "rejected": "n</s>"},
        {"prompt": "<s>q", "chosen": "<s>y</s>", "rejected": "<s>n</s>"},
    ]
    tokenizer = hugging_face_tokenizer(tmp_path, adds=adds)
    assert read_back(tmp_path, table, tokenizer) == [["<s>q", "y</s>", "n</s>"]] * 3


@pytest.mark.parametrize(
    ("turn", "message"),
    [
        ("{{ m.content.split('</think>')[-1] }}", "drops 'because' from chosen"),
        ("{{ m.content if m.role != 'system' }}", "drops the turn of 'system'"),
    ],
)
def test_a_template_that_drops_text_is_refused_and_can_be_replaced(tmp_path, turn, message):
    template = tiny_models.TEMPLATE.replace("{{ m.content }}", turn)
    row = {"system": "Be brief.", "question": "q", **ANSWERS, "chosen": "<think>because</think>y"}
    with pytest.raises(InputError, match=f"line 1: the chat template {message}"):
        read_back(tmp_path, [row], hugging_face_tokenizer(tmp_path, template=template))
    (tmp_path / "own.jinja").write_text(tiny_models.TEMPLATE)
    for name in ("plain", str(tmp_path / "own.jinja")):
        tokenizer = hugging_face_tokenizer(tmp_path, name, template=template)
        ((prompt, chosen, _),) = read_back(tmp_path, [row], tokenizer)
        assert "Be brief." in prompt and "<think>because</think>y</s>" in chosen


def test_the_summary_says_how_the_template_was_used(tmp_path):
    template = tiny_models.TEMPLATE.replace("<assistant>", "<assistant><think>")
    tokenizer = hugging_face_tokenizer(tmp_path, template=template)
    content = as_lines([{"prompt": "q", **ANSWERS}])
    assert "1 as plain text" in str(prepare(tmp_path, "a.jsonl", content, 64, tokenizer))
    as_chat = prepare(tmp_path, "a.jsonl", content, 64, tokenizer, chat=True)
    assert (as_chat.without_template, as_chat.other_generation_prompt) == (0, 1)


def test_the_request_is_not_scored_if_a_template_rewrites_earlier_turns(tmp_path):
    mark_if_open = "{{ '!' if add_generation_prompt }}"
    tokenizer = hugging_face_tokenizer(tmp_path, template=mark_if_open + tiny_models.TEMPLATE)
    assert read_back(tmp_path, [WHOLE], tokenizer) == [
        ["<user>q</s>\n<assistant>", "y</s>\n", "n</s>\n"]
    ]


def test_a_template_that_tells_the_date_always_gets_the_same_one(tmp_path):
    template = "{{ strftime_now('%d %b %Y') }}" + tiny_models.TEMPLATE
    tokenizer = hugging_face_tokenizer(tmp_path, template=template)
    assert read_back(tmp_path, [WHOLE], tokenizer)[0][0].startswith("01 Jan 2025<user>")


def test_a_cut_prompt_keeps_its_start_token_and_system_turn(tmp_path):
    row = {"system": "s", "question": "a" * 50 + "the end", **ANSWERS}
    ((prompt, _, _),) = read_back(tmp_path, [row], prompt=36)
    assert prompt == "<system: s\nuser: the end\nassistant: "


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
        ("a.csv", as_csv([ROWS[1] | {"chosen": '[{"role": cut'}]), "line 2: chosen has a conv"),
        ("a.csv", "question, chosen, rejected\nq, y, n", "line 2: a space stands after each"),
        ("a.csv", 'prompt,chosen,rejected\n"It is", "blue", "red"', "line 2: a space stands betw"),
        ("a.csv", 'prompt, chosen, rejected\n"It is", "blue", "red"', "line 2: a space stands"),
        ("a.tsv", 'prompt\tchosen\trejected\np\ta\t"b\nq\tc\td"', "line 2: a quote joins 2 lines"),
        ("a.tsv", 'prompt\tchosen\trejected\np\t"Yes," she said\tno', "line 2: not CSV.*double"),
        ("a.jsonl", "version https://git-lfs.github.com/spec/v1\n", "is a Git LFS pointer"),
        ("a.jsonl.zst", b"\x28\xb5\x2f\xfd", "is compressed with zstd"),
        ("a.jsonl.xz", lzma.compress(ROW.encode())[:-20], "is damaged"),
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
    content = as_lines(
        [dict(zip(("prompt", "chosen", "rejected"), row, strict=True)) for row in table * 2]
    )
    summary = prepare(tmp_path, "a.jsonl", content, block=8)
    assert str(summary).split("; ")[1:] == [
        "2 cut to the limits",
        "dropped 2 with equal completions (the first at line 1)",
        "dropped 2 whose prompt alone fills --block_size (the first at line 2)",
        "dropped 2 that differ only beyond the limits (the first at line 3)",
    ]
    with pytest.raises(InputError, match="8 of 8 pairs would be cut or dropped"):
        summary.validate(0.99)
    summary.validate(1)
    pairs = dataset.PairDataset(summary, None)
    assert [decoded(part[:, 0]) for part in pairs[1].segments] == ["<pq", "abcde", "x>"]
    assert pairs.describe_samples([1]) == f"sample 1 ({tmp_path}/a.jsonl, line 8)"
    pairs = dataset.PairDataset(prepare(tmp_path, "a.jsonl", content, prompt=2, completion=2), None)
    assert [decoded(part[:, 0]) for part in pairs[1].segments] == ["<q", "ab", "x>"]


def test_it_tokenises_again_only_what_has_changed_or_is_damaged(tmp_path, monkeypatch):
    calls, tokenise = [], tokenization.tokenize_pairs
    monkeypatch.setattr(
        tokenization, "tokenize_pairs", lambda *args: calls.append(1) or tokenise(*args)
    )
    first = prepare(tmp_path, "a.jsonl", ROW)
    assert (prepare(tmp_path, "b.jsonl", ROW).digest, len(calls)) == (first.digest, 1)
    assert prepare(tmp_path, "a.jsonl", ROW.replace("2", "4")).digest != first.digest
    (tmp_path / first.folder / "tokens").write_bytes(b"")
    assert (prepare(tmp_path, "a.jsonl", ROW), len(calls)) == (first, 3)


def test_tokenising_goes_on_after_a_fault(tmp_path, monkeypatch):
    content = as_lines([{"prompt": str(number), **ANSWERS} for number in range(5)])
    (tmp_path / "whole").mkdir()
    expected = prepare(tmp_path / "whole", "a.jsonl", content)
    batches, tokenise = [], tokenization.tokenize_pairs

    def fail_once(pairs, tokenizer):
        batches.append([pair.prompt.value for pair in pairs])
        assert len(batches) != 2, "a fault"
        return tokenise(pairs, tokenizer)

    monkeypatch.setattr(text_pairs, "_SHARD_ROWS", 2)
    monkeypatch.setattr(tokenization, "tokenize_pairs", fail_once)
    with pytest.raises(AssertionError, match="a fault"):
        prepare(tmp_path, "a.jsonl", content)
    assert prepare(tmp_path, "a.jsonl", content).digest == expected.digest
    assert batches == [["0", "1"], ["2", "3"], ["2", "3"], ["4"]]
    assert not (tmp_path / "work").exists()


def test_a_cache_of_the_first_release_is_not_used_if_it_dropped_the_prompt(tmp_path):
    cache, limits = tmp_path / "cache", dataset.LengthLimits(64)
    entry = dataset.PendingPair(
        1, dataset.PreferencePair(*map(dataset.to_token_array, ([0], [1], [2])))
    )
    for column, is_used in (("prompt", True), ("question", False)):
        (path := tmp_path / f"{column}.jsonl").write_text(as_lines([{column: "q", **ANSWERS}]))
        source = text_pairs.TextPairFile(path, ByteTokenizer(), limits)
        folder = dataset.dataset_cache_dir(cache, source.cache_key(cache), limits, format=1)
        summary = dataset.write_cache(folder, path, [entry], limits)
        assert text_pairs.find_v1_cache(source, cache) == (summary if is_used else None)


def open_tokens(folder, streams=2, row_length=None):
    info = pretokenized.read_info(folder / "t.json", row_length, None)
    store = pretokenized.TokenPairFiles(folder / "t.bin", info, streams)
    limits, cache = dataset.LengthLimits(64), folder / "cache"
    summary = pretokenized.build_cache(store, folder / "t.jsonl", folder / "t.json", limits, cache)
    return dataset.PairDataset(summary, folder / "local", store.read_model_tokens)


@pytest.fixture
def packed(tmp_path):
    row = {"prompt": "hi", "chosen": [[1, 2, 3], [4, 5, 6]], "rejected": [[7, 8, 9]]}
    (tmp_path / "source.jsonl").write_text(as_lines([row, row]))
    assert pack.pack_pairs(tmp_path / "source.jsonl", str(tmp_path / "t"), 10, 5) == 2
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
