"""Turns a pair into tokens: formats it as three texts, and splits the tokens where they differ."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any, Protocol

from elasticd.trainer.dpo.data.chat_messages import (
    ChatMessages,
    contains_text,
    extract_text,
    make_turn,
)
from elasticd.trainer.dpo.data.row_layouts import ChatPair, TextPair, common_prefix_length

_TAG = re.compile(r"<[^<>]{1,40}>")
_PLACEHOLDER = "elasticd-placeholder-answer"
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_TEMPLATE_HINT = "give --chat_template a template that keeps it, or remove it from the data"


@dataclass(frozen=True)
class FormattedText:
    value: str
    is_complete: bool  # it ends with a completion
    is_chat: bool  # it came from the chat template, which has placed the special tokens


class Tokenizer(Protocol):
    digest: str  # of all that decides its tokens
    first_token: int  # stands in for an empty prompt
    start_text: str  # the start token as text, if it differs from the end token
    has_chat_template: bool

    def encode(self, texts: Sequence[FormattedText]) -> list[list[int]]: ...

    def decode(self, tokens: Sequence[int]) -> str: ...

    def render(self, messages: ChatMessages, is_complete: bool, options: dict[str, Any]) -> str:
        """An incomplete conversation leads up to the assistant's answer."""


@dataclass
class ByteTokenizer:
    """The tokens are the 256 bytes and two more."""

    BOS, EOS, VOCAB_SIZE = 256, 257, 258
    digest: str = "bytes"
    first_token: int = BOS
    start_text: str = ""
    has_chat_template: bool = False

    def encode(self, texts: Sequence[FormattedText]) -> list[list[int]]:
        return [[self.BOS, *text.value.encode(), *[self.EOS] * text.is_complete] for text in texts]

    def decode(self, tokens: Sequence[int]) -> str:
        return bytes(token for token in tokens if token < self.BOS).decode(errors="replace")

    def render(self, messages: ChatMessages, is_complete: bool, options: dict[str, Any]) -> str:
        if not all(isinstance(message.get("content"), str) for message in messages):
            raise ValueError("the built-in tokenizer takes only messages whose content is a string")
        turns = [f"{message['role']}: {message['content']}" for message in messages]
        return "\n".join(turns if is_complete else [*turns, "assistant: "])


class TemplateUsage(Enum):
    """How a pair was formatted. The values are stored in the cache."""

    NORMAL = 0
    WITHOUT_TEMPLATE = 1  # plain text, although the model has a chat template
    OTHER_GENERATION_PROMPT = 2  # the template opens a stored answer differently from a new one


@dataclass(frozen=True)
class FormattedPair:
    prompt: FormattedText
    with_chosen: FormattedText
    with_rejected: FormattedText
    template_usage: TemplateUsage


@dataclass(frozen=True)
class TokenizedPair:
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
            FormattedText(pair.prompt, is_complete=False, is_chat=False),
            FormattedText(pair.prompt + chosen, is_complete=True, is_chat=False),
            FormattedText(pair.prompt + rejected, is_complete=True, is_chat=False),
            TemplateUsage.WITHOUT_TEMPLATE if tokenizer.has_chat_template else TemplateUsage.NORMAL,
        )
    prompt = tokenizer.render(pair.prompt, False, pair.template_options)
    wholes = []
    for name, completion in (("chosen", pair.chosen), ("rejected", pair.rejected)):
        whole = tokenizer.render(pair.prompt + completion, True, pair.template_options)
        _check_prompt_is_kept(pair.prompt, whole)
        _check_completion_is_kept(name, completion, whole)
        wholes.append(FormattedText(whole, is_complete=True, is_chat=True))
    is_usual = all(whole.value.startswith(prompt) for whole in wholes)
    if not is_usual and _rewrites_earlier_turns(pair.prompt, prompt, wholes[0].value):
        # Without this, the user's last turn would be scored as a part of the completion.
        answered = pair.prompt + make_turn("assistant", _PLACEHOLDER)
        prompt = tokenizer.render(answered, True, pair.template_options).partition(_PLACEHOLDER)[0]
    return FormattedPair(
        FormattedText(prompt, is_complete=False, is_chat=True),
        wholes[0],
        wholes[1],
        TemplateUsage.NORMAL if is_usual else TemplateUsage.OTHER_GENERATION_PROMPT,
    )


def tokenize_pairs(pairs: Sequence[FormattedPair], tokenizer: Tokenizer) -> list[TokenizedPair]:
    """Encodes all pairs with one call of the tokenizer."""
    texts = [text for p in pairs for text in (p.prompt, p.with_chosen, p.with_rejected)]
    encoded = tokenizer.encode(texts)
    results = []
    for at in range(0, len(encoded), 3):
        prompt, with_chosen, with_rejected = encoded[at : at + 3]
        # Tokens may merge across the prompt's end, and those belong to the completion.
        shared = common_prefix_length([prompt, with_chosen[:-1], with_rejected[:-1]])
        prompt = prompt[:shared] or [tokenizer.first_token]
        results.append(TokenizedPair(prompt, with_chosen[shared:], with_rejected[shared:]))
    return results


def count_header_tokens(pair: TextPair | ChatPair, prompt: list[int], tokenizer: Tokenizer) -> int:
    """Returns how many tokens precede the user's text: the start token and the system turn."""
    if isinstance(pair, TextPair):
        return int(prompt[0] == tokenizer.first_token)
    systems = pair.prompt[:1] if pair.prompt[0]["role"] == "system" else []
    empty_request = tokenizer.render(systems + make_turn("user", ""), False, pair.template_options)
    (header,) = tokenizer.encode([FormattedText(empty_request, is_complete=False, is_chat=True)])
    return common_prefix_length([header, prompt])


def _rewrites_earlier_turns(messages: ChatMessages, prompt: str, whole: str) -> bool:
    """True if the template writes earlier turns differently once an answer follows them."""
    shared = os.path.commonprefix([prompt, whole])  # noqa: RUF071 - text, not paths
    return prompt.rfind(extract_text(messages[-1:]).strip()) >= len(shared)


def _check_prompt_is_kept(prompt: ChatMessages, rendered: str) -> None:
    """Templates may remove earlier reasoning, and switches such as /no_think, but not a turn."""
    for message in prompt:
        text = extract_text([message])
        if message["role"] in ("assistant", "tool") or text in rendered:
            continue
        words = [word for word in text.split() if not word.startswith("/")]
        if sum(word in rendered for word in words) < 0.8 * len(words):
            role = message["role"][:40]
            raise ValueError(f"the chat template drops the turn of {role!r}: {_TEMPLATE_HINT}")


def _check_completion_is_kept(name: str, completion: ChatMessages, rendered: str) -> None:
    for message in completion:
        if message["role"] != "assistant":
            continue
        # A template may replace tags such as <think> with its own.
        pieces = _TAG.split(extract_text([message]))
        pieces += [str(message[key]) for key in _REASONING_KEYS if key in message]
        for piece in pieces:
            if not contains_text(rendered, piece):
                raise ValueError(
                    f"the chat template drops {piece.strip()[:60]!r} from {name}: {_TEMPLATE_HINT}"
                )
