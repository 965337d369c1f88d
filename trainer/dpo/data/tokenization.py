"""Turns a pair into tokens.

A pair is formatted as three texts: the prompt alone, and the prompt with each completion. The
completions' tokens begin where the three encodings start to differ.
"""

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
    is_complete: bool  # the text ends with a completion
    is_chat: bool  # the chat template wrote the text, including its special tokens


class Tokenizer(Protocol):
    digest: str  # a hash of everything that determines the tokens
    first_token: int  # used as the prompt when a pair has none
    start_text: str  # the start token as text, if it differs from the end token
    has_chat_template: bool

    def encode(self, texts: Sequence[FormattedText]) -> list[list[int]]: ...

    def decode(self, tokens: Sequence[int]) -> str: ...

    def render(self, messages: ChatMessages, is_complete: bool, options: dict[str, Any]) -> str:
        """Applies the chat template. An incomplete conversation gets the generation prompt."""


@dataclass
class ByteTokenizer:
    """The built-in tokenizer. Its tokens are the 256 bytes, a start token and an end token."""

    BOS, EOS, VOCAB_SIZE = 256, 257, 258
    digest: str = "bytes"
    first_token: int = BOS
    start_text: str = ""
    has_chat_template: bool = False

    def encode(self, texts: Sequence[FormattedText]) -> list[list[int]]:
        return [
            [self.BOS, *text.value.encode(), *([self.EOS] if text.is_complete else [])]
            for text in texts
        ]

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
    OTHER_GENERATION_PROMPT = 2  # a stored answer does not start with the generation prompt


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
        return _format_text_pair(pair, tokenizer)
    return _format_chat_pair(pair, tokenizer)


def _format_text_pair(pair: TextPair, tokenizer: Tokenizer) -> FormattedPair:
    chosen, rejected = pair.chosen, pair.rejected
    if pair.prompt:
        # A completion that was formatted separately may begin with its own start token.
        chosen = chosen.removeprefix(tokenizer.start_text)
        rejected = rejected.removeprefix(tokenizer.start_text)
    usage = TemplateUsage.WITHOUT_TEMPLATE if tokenizer.has_chat_template else TemplateUsage.NORMAL
    return FormattedPair(
        prompt=FormattedText(pair.prompt, is_complete=False, is_chat=False),
        with_chosen=FormattedText(pair.prompt + chosen, is_complete=True, is_chat=False),
        with_rejected=FormattedText(pair.prompt + rejected, is_complete=True, is_chat=False),
        template_usage=usage,
    )


def _format_chat_pair(pair: ChatPair, tokenizer: Tokenizer) -> FormattedPair:
    def render_with(column: str, completion: ChatMessages) -> str:
        rendered = tokenizer.render(pair.prompt + completion, True, pair.template_options)
        _check_prompt_is_kept(pair.prompt, rendered)
        _check_completion_is_kept(column, completion, rendered)
        return rendered

    prompt = tokenizer.render(pair.prompt, False, pair.template_options)
    with_chosen = render_with("chosen", pair.chosen)
    with_rejected = render_with("rejected", pair.rejected)
    usage = TemplateUsage.NORMAL
    if not (with_chosen.startswith(prompt) and with_rejected.startswith(prompt)):
        usage = TemplateUsage.OTHER_GENERATION_PROMPT
        if _rewrites_earlier_turns(pair.prompt, prompt, with_chosen):
            # Render the prompt with an answer after it. Otherwise the user's last turn would be
            # scored as if it belonged to the completion.
            answered = pair.prompt + make_turn("assistant", _PLACEHOLDER)
            rendered = tokenizer.render(answered, True, pair.template_options)
            prompt = rendered.partition(_PLACEHOLDER)[0]
    return FormattedPair(
        prompt=FormattedText(prompt, is_complete=False, is_chat=True),
        with_chosen=FormattedText(with_chosen, is_complete=True, is_chat=True),
        with_rejected=FormattedText(with_rejected, is_complete=True, is_chat=True),
        template_usage=usage,
    )


def tokenize_pairs(pairs: Sequence[FormattedPair], tokenizer: Tokenizer) -> list[TokenizedPair]:
    """Encodes all pairs with one call of the tokenizer."""
    texts = [text for pair in pairs for text in (pair.prompt, pair.with_chosen, pair.with_rejected)]
    encoded = tokenizer.encode(texts)
    results = []
    for start in range(0, len(encoded), 3):
        prompt, with_chosen, with_rejected = encoded[start : start + 3]
        # A token that spans the end of the prompt belongs to the completion.
        shared = common_prefix_length([prompt, with_chosen[:-1], with_rejected[:-1]])
        prompt = prompt[:shared] or [tokenizer.first_token]
        results.append(TokenizedPair(prompt, with_chosen[shared:], with_rejected[shared:]))
    return results


def count_header_tokens(pair: TextPair | ChatPair, prompt: list[int], tokenizer: Tokenizer) -> int:
    """Returns how many tokens precede the user's text: the start token and the system turn."""
    if isinstance(pair, TextPair):
        return int(prompt[0] == tokenizer.first_token)
    system_turns = pair.prompt[:1] if pair.prompt[0]["role"] == "system" else []
    empty_request = tokenizer.render(
        system_turns + make_turn("user", ""), False, pair.template_options
    )
    (header,) = tokenizer.encode([FormattedText(empty_request, is_complete=False, is_chat=True)])
    return common_prefix_length([header, prompt])


def _rewrites_earlier_turns(messages: ChatMessages, prompt: str, with_answer: str) -> bool:
    """True if the chat template writes earlier turns differently once an answer follows them."""
    shared = os.path.commonprefix([prompt, with_answer])  # noqa: RUF071 - text, not paths
    return prompt.rfind(extract_text(messages[-1:]).strip()) >= len(shared)


def _check_prompt_is_kept(prompt: ChatMessages, rendered: str) -> None:
    """A chat template may remove earlier reasoning and switches such as /no_think, but no turn."""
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
        # A chat template may replace tags such as <think> with its own.
        pieces = _TAG.split(extract_text([message]))
        pieces += [str(message[key]) for key in _REASONING_KEYS if key in message]
        for piece in pieces:
            if not contains_text(rendered, piece):
                raise ValueError(
                    f"the chat template drops {piece.strip()[:60]!r} from {name}: {_TEMPLATE_HINT}"
                )
