"""Finding the prompt and the completions in a row."""

import json

import pytest

from elasticd.trainer.dpo.errors import InputError
from tests.unit.trainer.dpo.data.helpers import (
    ANSWERS,
    FULL_CHATS,
    NO,
    SYSTEM,
    USER,
    YES,
    as_csv,
    as_lines,
    as_parquet,
    prepare,
    read_back,
)

ANSWER_TURNS = {"chosen": [YES], "rejected": [NO]}
FULL_CHATS_WITH_SYSTEM = {"chosen": [SYSTEM, USER, YES], "rejected": [SYSTEM, USER, NO]}
HUMAN = {"from": "human", "value": "q"}
GPT_YES = {"from": "gpt", "value": "y"}
GPT_NO = {"from": "gpt", "value": "n"}
LAYOUTS = {
    "user: q": [
        {"prompt": [USER], **ANSWER_TURNS},
        FULL_CHATS,
        {"prompt": "q", **FULL_CHATS},
        {"prompt": "q", "messages": [USER, YES], **FULL_CHATS},
        {"prompt": [USER], **FULL_CHATS},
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
        {"system": "s", **FULL_CHATS},
        {"system": "s", "prompt": "q", **FULL_CHATS_WITH_SYSTEM},
        {"prompt": [SYSTEM, USER], **FULL_CHATS},
        {"prompt": [USER], **FULL_CHATS_WITH_SYSTEM},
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
        ({"system": "other", **FULL_CHATS_WITH_SYSTEM}, "give --ignore_columns system"),
        ({"prompt": "q", "images": ["a.png"], **ANSWERS}, "takes only text"),
        ({"prompt": "other", **FULL_CHATS}, "a user turn that differs from the prompt"),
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
