"""Finds the prompt and the two completions in a row, whichever common layout the row has.

Every function is pure, and raises ValueError for a row that it cannot read with certainty.
"""

import json
import os
from dataclasses import dataclass, field
from typing import Any

from elasticd.trainer.dpo.data.chat_messages import (
    ChatMessages,
    contains_text,
    decode_literal,
    extract_text,
    make_turn,
    parse_messages,
    require_valid_text,
)

_QUESTION_COLUMNS = ("prompt", "question", "instruction")
_CONVERSATION_COLUMNS = ("conversations", "messages")
# Data sets keep prompt text in these too, but there is no standard way to combine them.
_UNSUPPORTED_COLUMNS = ("context", "passage", "query", "problem", "system_prompt")
_IMAGE_COLUMNS = ("image", "images")
# A row that uses one of these is a conversation, even if all of its values are strings.
_CHAT_COLUMNS = ("question", "instruction", "input", "system", "history")
KNOWN_COLUMNS = (
    *("prompt", "chosen", "rejected", "tools", "chat_template_kwargs"),
    *_CHAT_COLUMNS,
    *_CONVERSATION_COLUMNS,
    *_UNSUPPORTED_COLUMNS,
    *_IMAGE_COLUMNS,
)
PROMPT_COLUMN_HINT = "name the prompt's column prompt, question, instruction or conversations"
_MAX_LISTED_COLUMNS = 20

DataRow = dict[str, Any]


@dataclass(frozen=True)
class TextPair:
    """Plain text, in which each completion continues the prompt."""

    prompt: str
    chosen: str
    rejected: str

    @property
    def has_short_prompt(self) -> bool:
        """True for at most two words. Text without spaces, such as Chinese, counts by length."""
        return len(self.prompt.split()) <= 2 and (self.prompt.isascii() or len(self.prompt) < 8)


@dataclass(frozen=True)
class ChatPair:
    """A conversation, and two continuations that begin with the assistant."""

    prompt: ChatMessages
    chosen: ChatMessages
    rejected: ChatMessages
    template_options: dict[str, Any] = field(default_factory=dict)


def parse_row(row: DataRow, strings_are_chat: bool = False) -> TextPair | ChatPair:
    """With `strings_are_chat`, a string prompt is a user turn instead of text to continue."""
    chosen, rejected = _read_completion(row, "chosen"), _read_completion(row, "rejected")
    pair: TextPair | ChatPair
    if isinstance(chosen, str) and isinstance(rejected, str):
        pair = _from_strings(row, chosen, rejected, strings_are_chat)
    elif isinstance(chosen, list) and isinstance(rejected, list):
        pair = _from_conversations(row, chosen, rejected)
    else:
        raise ValueError("chosen and rejected must both be strings, or both conversations")
    _check_unused_columns(row, pair)
    return pair


def unknown_columns(row: DataRow) -> list[str]:
    return [name for name in row if name not in KNOWN_COLUMNS]


def format_columns(names: list[str]) -> str:
    listed = ", ".join(repr(name[:40]) for name in names[:_MAX_LISTED_COLUMNS])
    return listed + (", ..." if len(names) > _MAX_LISTED_COLUMNS else "")


def _from_strings(row: DataRow, chosen: str, rejected: str, is_chat: bool) -> TextPair | ChatPair:
    prompt, question = _read_prompt_column(row, "prompt"), _find_question(row)
    has_conversation = any(_read_prompt_column(row, name) for name in _CONVERSATION_COLUMNS)
    if isinstance(prompt, str) and not is_chat:
        # Some data sets also keep the columns from which they built the prompt.
        values = [_read_prompt_column(row, name) for name in _CHAT_COLUMNS]
        if all(contains_text(prompt, extract_text(value)) for value in values if value):
            return TextPair(prompt, chosen, rejected)
    if question or has_conversation:
        return _from_conversations(
            row, make_turn("assistant", chosen), make_turn("assistant", rejected)
        )
    if is_chat or _read_prompt_column(row, "system"):
        raise _missing_prompt_error(row, "there is no prompt")
    shared = os.path.commonprefix([chosen, rejected])  # noqa: RUF071 - text, not paths
    shared = shared.removesuffix(" ")  # a space belongs to the word after it
    if not shared and unknown_columns(row):  # one of those columns may be the prompt
        problem = "there is no prompt, and chosen and rejected begin differently"
        error = _missing_prompt_error(row, problem)
        raise ValueError(f"{error}, or list the other columns in --ignore_columns")
    return TextPair(shared, chosen[len(shared) :], rejected[len(shared) :])


def _from_conversations(row: DataRow, chosen: ChatMessages, rejected: ChatMessages) -> ChatPair:
    shared = chosen[: common_prefix_length([chosen[:-1], rejected[:-1]])]
    if not shared or shared[0]["role"] == "assistant":
        shared = []  # both hold only completions, whose first turns may be equal
    prompt = _merge_prompt(_find_question(row), shared)
    # Read `conversations` only as a last resort: it is often a copy of the chosen conversation.
    if not _has_user_turn(prompt):
        conversations = [_read_prompt_column(row, name) for name in _CONVERSATION_COLUMNS]
        prompt = _merge_prompt(prompt, _as_prompt(next(filter(None, conversations), [])))
    if not _has_user_turn(prompt):
        problem = "there is no prompt, and chosen and rejected share no user turn"
        raise _missing_prompt_error(row, problem)
    prompt = _with_system(row, _with_history(row, prompt))
    chosen, rejected = chosen[len(shared) :], rejected[len(shared) :]
    for name, completion in (("chosen", chosen), ("rejected", rejected)):
        if (role := completion[0]["role"]) != "assistant":
            raise ValueError(
                f"{name} continues the prompt with a turn of {role[:40]!r}: make chosen and "
                "rejected equal up to the assistant's answer"
            )
    return ChatPair(prompt, chosen, rejected, _template_options(row))


def _find_question(row: DataRow) -> str | ChatMessages | None:
    """Returns the first prompt column that has a value. Alpaca's `input` is appended to it."""
    candidates = (_read_prompt_column(row, name) for name in _QUESTION_COLUMNS)
    question = next(filter(None, candidates), None)
    addition = _read_prompt_column(row, "input")
    if question is None:
        return addition
    if isinstance(question, str) and isinstance(addition, str):
        # Only `prompt` can include the input already. An instruction may contain it by chance.
        is_included = bool(_read_prompt_column(row, "prompt")) and contains_text(question, addition)
        return question if is_included else f"{question}\n{addition}"
    return question


def _merge_prompt(prompt: str | ChatMessages | None, shared: ChatMessages) -> ChatMessages:
    """Joins a prompt to the turns that both conversations begin with. Overlap counts once."""
    if not prompt:
        return shared
    if isinstance(prompt, str):
        requests = [extract_text([message]) for message in shared if message["role"] == "user"]
        if contains_text(extract_text(shared), prompt) and requests:
            return shared
        if requests and all(contains_text(prompt, request) for request in requests):
            return shared  # the prompt is these turns, formatted as text
        prompt = make_turn("user", prompt)
    if not _has_user_turn(shared):
        return prompt if prompt[: len(shared)] == shared else shared + prompt
    for start in range(len(shared)):
        if shared[start : start + len(prompt)] == prompt:
            return shared
    for overlap in range(min(len(prompt), len(shared)), 0, -1):
        if prompt[-overlap:] == shared[:overlap]:
            return prompt + shared[overlap:]
    if prompt[-1]["role"] == "user":
        raise ValueError(
            "chosen and rejected begin with a user turn that differs from the prompt: make them "
            "agree, or put the prompt's column in --ignore_columns"
        )
    return prompt + shared


def _as_prompt(conversation: str | ChatMessages) -> ChatMessages:
    if isinstance(conversation, str):
        raise ValueError("conversations or messages must be a list of messages")
    if conversation and conversation[-1]["role"] == "assistant":
        raise ValueError("the conversation ends with an answer: end it with a user turn")
    return conversation


def _with_history(row: DataRow, prompt: ChatMessages) -> ChatMessages:
    history = _read_prompt_column(row, "history")
    if isinstance(history, str):
        raise ValueError("history must be a list of [question, answer] pairs, or of messages")
    if not history or history[0] in prompt[:-1]:
        return prompt
    system_turns = 1 if prompt[0]["role"] == "system" else 0
    return prompt[:system_turns] + history + prompt[system_turns:]


def _with_system(row: DataRow, prompt: ChatMessages) -> ChatMessages:
    system = _read_prompt_column(row, "system")
    if not system or prompt[0]["role"] == "system":
        return prompt
    return (make_turn("system", system) if isinstance(system, str) else system) + prompt


def _check_unused_columns(row: DataRow, pair: TextPair | ChatPair) -> None:
    """Raises ValueError if a column that was not used has prompt text or images."""
    for name in filter(row.get, (*_CHAT_COLUMNS, *_UNSUPPORTED_COLUMNS)):
        value = row[name]
        if name in _CHAT_COLUMNS:
            value = extract_text(_read_prompt_column(row, name) or "")
        if not _is_empty(value) and not contains_text(extract_text(pair.prompt), str(value)):
            raise ValueError(
                f"the column {name} has text that is not in the prompt: add the text to the "
                f"prompt, or give --ignore_columns {name}"
            )
    for name in filter(row.get, _IMAGE_COLUMNS):
        if not _is_empty(row[name]):
            raise ValueError(
                f"the column {name} is not empty, and the trainer takes only text: give "
                f"--ignore_columns {name} to train without it"
            )


def _has_user_turn(messages: ChatMessages) -> bool:
    return any(message["role"] not in ("system", "assistant") for message in messages)


def _missing_prompt_error(row: DataRow, problem: str) -> ValueError:
    others = unknown_columns(row)
    ignored = f" (ignored columns: {format_columns(others)})" if others else ""
    return ValueError(f"{problem}{ignored}: {PROMPT_COLUMN_HINT}")


def _read_completion(row: DataRow, name: str) -> str | ChatMessages:
    if row.get(name) is None:
        raise ValueError(
            f"{name} is missing (the row has {format_columns([*row])}): name the two answers "
            "chosen and rejected"
        )
    return _text_or_messages(name, row[name])


def _read_prompt_column(row: DataRow, name: str) -> str | ChatMessages | None:
    """Returns the column's text or messages, or None if the column is empty or absent."""
    value = row.get(name)
    if value is None or value in ("", []) or (name != "prompt" and _is_empty(value)):
        return None
    if name == "history":
        value = _history_as_messages(decode_literal(value) if isinstance(value, str) else value)
    return _text_or_messages(name, value)


def _is_empty(value: Any) -> bool:
    """Also true for `[]`, which is how a CSV cell holds an empty list."""
    return value.strip() in ("", "[]") if isinstance(value, str) else value in (None, [])


def _history_as_messages(history: Any) -> Any:
    """Converts Alpaca's [question, answer] pairs, and returns anything else unchanged."""
    if not isinstance(history, list):
        return history
    if not all(isinstance(turns, list | tuple) and len(turns) == 2 for turns in history):
        return history
    messages = []
    for question, answer in history:
        messages += make_turn("user", question) + make_turn("assistant", answer)
    return messages


def _text_or_messages(name: str, value: Any) -> str | ChatMessages:
    messages = parse_messages(name, value)
    return require_valid_text(name, value) if messages is None else messages


def _template_options(row: DataRow) -> dict[str, Any]:
    tools, options = (_json_value(row, name) for name in ("tools", "chat_template_kwargs"))
    if not isinstance(options or {}, dict):
        raise ValueError("chat_template_kwargs must be an object")
    return {"tools": tools or None, **(options or {})}


def _json_value(row: DataRow, name: str) -> Any:
    value = row.get(name) or None
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError):
        raise ValueError(f"{name} is not valid JSON") from None


def common_prefix_length(sequences: list[list[Any]]) -> int:
    """Returns the number of leading items that are equal in all sequences."""
    for length, items in enumerate(zip(*sequences, strict=False)):
        if items.count(items[0]) < len(items):
            return length
    return min(map(len, sequences))
