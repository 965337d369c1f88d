"""Special tokens and chat templates."""

import pytest

from elasticd.trainer.dpo.errors import InputError
from tests import tiny_models
from tests.unit.trainer.dpo.data.helpers import ANSWERS, FULL_CHATS, as_lines, prepare, read_back


def hugging_face_tokenizer(directory, chat_template=None, **options):
    from elasticd.trainer.dpo.models import huggingface

    return huggingface.HuggingFaceTokenizer(
        tiny_models.make_tokenizer(directory, **options), chat_template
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
    assert read_back(tmp_path, [FULL_CHATS], tokenizer) == [
        ["<user>q</s>\n<assistant>", "y</s>\n", "n</s>\n"]
    ]


def test_a_template_that_tells_the_date_always_gets_the_same_one(tmp_path):
    template = "{{ strftime_now('%d %b %Y') }}" + tiny_models.TEMPLATE
    tokenizer = hugging_face_tokenizer(tmp_path, template=template)
    assert read_back(tmp_path, [FULL_CHATS], tokenizer)[0][0].startswith("01 Jan 2025<user>")


def test_a_cut_prompt_keeps_its_start_token_and_system_turn(tmp_path):
    row = {"system": "s", "question": "a" * 50 + "the end", **ANSWERS}
    ((prompt, _, _),) = read_back(tmp_path, [row], prompt=36)
    assert prompt == "<system: s\nuser: the end\nassistant: "
