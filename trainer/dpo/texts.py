"""Turns a pair into tokens: formats it as three texts, and splits the tokens where they differ."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any, Protocol

from elasticd.trainer.dpo.layouts import ChatPair, TextPair, common_length
from elasticd.trainer.dpo.messages import Messages, contains, text_of, turn

_TAG = re.compile(r"<[^<>]{1,40}>")
_PLACEHOLDER = "elasticd-placeholder-answer"
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_USE_ANOTHER_TEMPLATE = "give --chat_template a template that keeps it, or remove it from the data"


@dataclass(frozen=True)
class Text:
    value: str
    is_complete: bool  # it ends with a completion
    is_chat: bool  # it came from the chat template, which has placed the special tokens


class Tokenizer(Protocol):
    digest: str  # of all that decides its tokens
    first_token: int  # stands in for an empty prompt
    start_text: str  # the start token as text, if it differs from the end token
    has_chat_template: bool

    def encode(self, texts: Sequence[Text]) -> list[list[int]]: ...

    def decode(self, tokens: Sequence[int]) -> str: ...

    def render(self, messages: Messages, is_complete: bool, options: dict[str, Any]) -> str:
        """An incomplete conversation leads up to the assistant's answer."""


@dataclass
class ByteTokenizer:
    """The tokens are the 256 bytes and two more."""

    BEGIN, END, SIZE = 256, 257, 258
    digest: str = "bytes"
    first_token: int = BEGIN
    start_text: str = ""
    has_chat_template: bool = False

    def encode(self, texts: Sequence[Text]) -> list[list[int]]:
        return [
            [self.BEGIN, *text.value.encode(), *[self.END] * text.is_complete] for text in texts
        ]

    def decode(self, tokens: Sequence[int]) -> str:
        return bytes(token for token in tokens if token < self.BEGIN).decode(errors="replace")

    def render(self, messages: Messages, is_complete: bool, options: dict[str, Any]) -> str:
        if not all(isinstance(message.get("content"), str) for message in messages):
            raise ValueError("the built-in tokenizer takes only messages whose content is a string")
        turns = [f"{message['role']}: {message['content']}" for message in messages]
        return "\n".join(turns if is_complete else [*turns, "assistant: "])


class Format(Enum):
    """How a pair was formatted. The values are stored in the cache."""

    USUAL = 0
    WITHOUT_TEMPLATE = 1  # plain text, although the model has a chat template
    OTHER_GENERATION_PROMPT = 2  # the template opens a stored answer differently from a new one


@dataclass(frozen=True)
class FormattedPair:
    prompt: Text
    with_chosen: Text
    with_rejected: Text
    format: Format


@dataclass(frozen=True)
class TokenisedPair:
    prompt: list[int]
    chosen: list[int]
    rejected: list[int]


def format_pair(pair: TextPair | ChatPair, tokenizer: Tokenizer) -> FormattedPair:
    """Raises ValueError if the chat template refuses the pair, or leaves out some of its text."""
    if isinstance(pair, TextPair):
        chosen, rejected = pair.chosen, pair.rejected
        if pair.prompt:  # a completion that was formatted on its own has a start token too
            chosen = chosen.removeprefix(tokenizer.start_text)
            rejected = rejected.removeprefix(tokenizer.start_text)
        return FormattedPair(
            Text(pair.prompt, is_complete=False, is_chat=False),
            Text(pair.prompt + chosen, is_complete=True, is_chat=False),
            Text(pair.prompt + rejected, is_complete=True, is_chat=False),
            Format.WITHOUT_TEMPLATE if tokenizer.has_chat_template else Format.USUAL,
        )
    prompt = tokenizer.render(pair.prompt, False, pair.template_options)
    wholes = []
    for name, completion in (("chosen", pair.chosen), ("rejected", pair.rejected)):
        whole = tokenizer.render(pair.prompt + completion, True, pair.template_options)
        _check_prompt_is_kept(pair.prompt, whole)
        _check_completion_is_kept(name, completion, whole)
        wholes.append(Text(whole, is_complete=True, is_chat=True))
    is_usual = all(whole.value.startswith(prompt) for whole in wholes)
    if not is_usual and _loses_request(pair.prompt, prompt, wholes[0].value):
        # Without this, the user's last turn would be scored as a part of the completion.
        answered = pair.prompt + turn("assistant", _PLACEHOLDER)
        prompt = tokenizer.render(answered, True, pair.template_options).partition(_PLACEHOLDER)[0]
    return FormattedPair(
        Text(prompt, is_complete=False, is_chat=True),
        wholes[0],
        wholes[1],
        Format.USUAL if is_usual else Format.OTHER_GENERATION_PROMPT,
    )


def tokenise(pairs: Sequence[FormattedPair], tokenizer: Tokenizer) -> list[TokenisedPair]:
    """Encodes all pairs with one call of the tokenizer."""
    texts = [text for p in pairs for text in (p.prompt, p.with_chosen, p.with_rejected)]
    encoded = tokenizer.encode(texts)
    results = []
    for at in range(0, len(encoded), 3):
        prompt, with_chosen, with_rejected = encoded[at : at + 3]
        # Tokens may merge across the prompt's end, and those belong to the completion.
        shared = common_length([prompt, with_chosen[:-1], with_rejected[:-1]])
        prompt = prompt[:shared] or [tokenizer.first_token]
        results.append(TokenisedPair(prompt, with_chosen[shared:], with_rejected[shared:]))
    return results


def header_length(pair: TextPair | ChatPair, prompt: list[int], tokenizer: Tokenizer) -> int:
    """Returns how many tokens precede the user's text: the start token and the system turn."""
    if isinstance(pair, TextPair):
        return int(prompt[0] == tokenizer.first_token)
    systems = pair.prompt[:1] if pair.prompt[0]["role"] == "system" else []
    empty_request = tokenizer.render(systems + turn("user", ""), False, pair.template_options)
    (header,) = tokenizer.encode([Text(empty_request, is_complete=False, is_chat=True)])
    return common_length([header, prompt])


def _loses_request(messages: Messages, prompt: str, whole: str) -> bool:
    """True if the template writes earlier turns differently once an answer follows them."""
    shared = os.path.commonprefix([prompt, whole])  # noqa: RUF071 - text, not paths
    return prompt.rfind(text_of(messages[-1:]).strip()) >= len(shared)


def _check_prompt_is_kept(prompt: Messages, rendered: str) -> None:
    """Templates may remove earlier reasoning, and switches such as /no_think, but not a turn."""
    for message in prompt:
        text = text_of([message])
        if message["role"] in ("assistant", "tool") or text in rendered:
            continue
        words = [word for word in text.split() if not word.startswith("/")]
        if sum(word in rendered for word in words) < 0.8 * len(words):
            role = message["role"][:40]
            raise ValueError(
                f"the chat template drops the turn of {role!r}: {_USE_ANOTHER_TEMPLATE}"
            )


def _check_completion_is_kept(name: str, completion: Messages, rendered: str) -> None:
    for message in completion:
        if message["role"] != "assistant":
            continue
        # A template may replace tags such as <think> with its own.
        pieces = _TAG.split(text_of([message]))
        pieces += [str(message[key]) for key in _REASONING_KEYS if key in message]
        for piece in pieces:
            if not contains(rendered, piece):
                raise ValueError(
                    f"the chat template drops {piece.strip()[:60]!r} from {name}: "
                    f"{_USE_ANOTHER_TEMPLATE}"
                )
