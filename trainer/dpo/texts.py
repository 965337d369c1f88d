"""Turns a row in any of TRL's preference shapes into tokens. A bad row raises ValueError."""

import json
import os
from dataclasses import dataclass
from typing import Any, Protocol

COLUMNS = ("prompt", "chosen", "rejected", "tools", "chat_template_kwargs")

Messages = list[dict[str, Any]]
Tokens = tuple[list[int], list[int], list[int]]  # prompt, chosen, rejected


class Tokenizer(Protocol):
    digest: str  # of all that decides its tokens
    first_token: int  # stands in for an empty prompt

    def text(self, text: str, ends: bool) -> list[int]: ...

    def chat(self, messages: Messages, ends: bool, options: dict[str, Any]) -> list[int]:
        """If it does not end, it leads up to the assistant's answer."""


@dataclass
class ByteTokenizer:
    """The tokens are the 256 bytes and two more."""

    BEGIN, END, SIZE = 256, 257, 258
    digest: str = "bytes"
    first_token: int = BEGIN

    def text(self, text: str, ends: bool) -> list[int]:
        return [self.BEGIN, *text.encode(), *[self.END] * ends]

    def chat(self, messages: Messages, ends: bool, options: dict[str, Any]) -> list[int]:
        if not all(isinstance(message.get("content"), str) for message in messages):
            raise ValueError("the built-in tokenizer takes only messages whose content is a string")
        turns = [f"{message['role']}: {message['content']}" for message in messages]
        return self.text("\n".join(turns if ends else [*turns, "assistant: "]), ends)


def tokenise(row: dict[str, Any], tokenizer: Tokenizer) -> Tokens:
    prompt, chosen, rejected = _complete(row)
    if isinstance(prompt, str):
        texts = ((prompt, False), (prompt + chosen, True), (prompt + rejected, True))
        start, *wholes = (tokenizer.text(*one) for one in texts)
    else:
        chats = ((prompt, False), (prompt + chosen, True), (prompt + rejected, True))
        start, *wholes = (tokenizer.chat(*one, _options(row)) for one in chats)
    # Tokens may merge across the prompt's end, and those belong to the completion.
    shared = _common([start, *(whole[:-1] for whole in wholes)])
    return start[:shared] or [tokenizer.first_token], wholes[0][shared:], wholes[1][shared:]


def _complete(row: dict[str, Any]) -> tuple[Any, Any, Any]:
    """Returns three strings or three conversations, where the last two follow the first."""
    chosen, rejected = _field(row, "chosen"), _field(row, "rejected")
    if type(chosen) is not type(rejected):
        raise ValueError("chosen and rejected must both be strings, or both conversations")
    prompt = None if row.get("prompt") in (None, "", []) else _field(row, "prompt")
    if isinstance(chosen, str):
        if isinstance(prompt, list):
            return prompt, _turn("assistant", chosen), _turn("assistant", rejected)
        if prompt is not None or row.get("prompt") == "":
            return prompt or "", chosen, rejected
        cut = _common([chosen, rejected])
        cut -= chosen[:cut].endswith(" ")  # a space belongs to the word after it
    else:
        cut = _common([chosen[:-1], rejected[:-1]])
        # Many sets repeat the prompt in both conversations.
        if isinstance(prompt, list) and chosen[:cut][: len(prompt)] != prompt:
            return prompt, chosen, rejected
        if not cut and prompt is None:
            raise ValueError("there is no prompt, and chosen and rejected begin differently")
        if not cut:
            return _turn("user", prompt), chosen, rejected
    return chosen[:cut], chosen[cut:], rejected[cut:]


def _field(row: dict[str, Any], name: str) -> Any:
    value = row.get(name)
    if value is None:
        raise ValueError(f"{name} is missing")
    if isinstance(value, str):
        return _checked(name, value)
    if not (isinstance(value, list) and value and all(isinstance(one, dict) for one in value)):
        raise ValueError(f"{name} must be a string, or a list of messages")
    messages = [{k.lower(): v for k, v in one.items() if v is not None} for one in value]
    for message in messages:
        if not (isinstance(message.get("role"), str) and {"content", "tool_calls"} & {*message}):
            raise ValueError(f"each message of {name} needs a role and a content")
        _checked(name, str(message.get("content")))
    return messages


def _checked(name: str, text: str) -> str:
    try:
        text.encode()
    except UnicodeError:
        raise ValueError(f"{name} has half of a surrogate pair: remove it") from None
    return text


def _options(row: dict[str, Any]) -> dict[str, Any]:
    values = (row.get(name) or None for name in ("tools", "chat_template_kwargs"))
    tools, more = (json.loads(value) if isinstance(value, str) else value for value in values)
    if not isinstance(more or {}, dict):
        raise ValueError("chat_template_kwargs must be an object")
    return {"tools": tools or None, **(more or {})}


def _turn(role: str, content: Any) -> Messages:
    return [{"role": role, "content": content}]


def _common(sequences: list[Any]) -> int:
    if isinstance(sequences[0], str):
        return len(os.path.commonprefix(sequences))  # noqa: RUF071 - text, not paths
    columns = enumerate(zip(*sequences, strict=False))
    unequal = (at for at, items in columns if items.count(items[0]) < len(items))
    return next(unequal, min(map(len, sequences)))
