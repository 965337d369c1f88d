"""Reads a conversation as `{role, content}` messages, from any of its common forms.

A conversation may be a list in the OpenAI or the ShareGPT form, a single message, or a string that
holds either, as in a CSV cell. Any other form raises ValueError.
"""

import ast
import contextlib
import json
import re
from typing import Any

ChatMessages = list[dict[str, Any]]

_ROLE_ALIASES = {
    "system": "system",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "gpt": "assistant",
    "model": "assistant",
    "bot": "assistant",
}
_SPEAKER_KEYS = {"role", "from", "speaker", "author", "sender"}
_TEXT_KEYS = {"content", "value", "text", "message"}
_OBJECT_START_PATTERN = re.compile(r"""\s*(\[\s*)?\{\s*['"]""")
_SPEAKER_PATTERN = re.compile(
    rf"""^\s*\[\s*\{{\s*['"](role|content)['"]\s*:"""
    rf"""|['"](role|from)['"]\s*:\s*['"]({"|".join(_ROLE_ALIASES)})['"]""",
    re.IGNORECASE,
)


def make_turn(role: str, content: Any) -> ChatMessages:
    return [{"role": role, "content": content}]


def parse_messages(column: str, value: Any) -> ChatMessages | None:
    """Returns the messages in a column's value, or None if the value is ordinary text."""
    if isinstance(value, str):
        if not _OBJECT_START_PATTERN.match(value):
            return None
        decoded = decode_literal(value)
        if isinstance(decoded, str) and _SPEAKER_PATTERN.search(value):
            raise ValueError(f"{column} has a conversation that is not valid JSON: correct it")
        if not _looks_like_conversation(decoded):
            return None  # an ordinary answer can be JSON too
        value = decoded
    items = [value] if isinstance(value, dict) else value
    if not (isinstance(items, list) and items and all(isinstance(item, dict) for item in items)):
        raise ValueError(f"{column} must be a string, or a list of messages")
    return [_normalize_message(column, item) for item in items]


def decode_literal(text: str) -> Any:
    """Decodes JSON, or a value as pandas prints it. Returns any other text unchanged."""
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(text)
    # pandas writes a numpy array of messages with line breaks instead of commas.
    with_commas = re.sub(r"\}\r?\n\s*\{", "}, {", text.strip())
    with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return ast.literal_eval(with_commas)
    return text


def extract_text(value: str | ChatMessages) -> str:
    """Returns the text of all messages, without their roles."""
    if isinstance(value, str):
        return value
    texts = []
    for message in value:
        content = message.get("content", "")
        blocks = content if isinstance(content, list) else [content]
        for block in blocks:
            texts.append(str(block.get("text") or "") if isinstance(block, dict) else str(block))
    return "\n".join(texts)


def contains_text(text: str, fragment: str) -> bool:
    """Ignores whitespace, because chat templates and data sets often change it."""
    return fragment in text or "".join(fragment.split()) in "".join(text.split())


def require_valid_text(column: str, text: str) -> str:
    try:
        text.encode()
    except UnicodeError:
        raise ValueError(f"{column} has half of a surrogate pair: remove it") from None
    return text


def _looks_like_conversation(value: Any) -> bool:
    if isinstance(value, dict):
        return _has_known_role(value) and _has_key(value, _TEXT_KEYS | {"tool_calls"})
    if not (isinstance(value, list) and value and isinstance(value[0], dict)):
        return False
    first = value[0]
    has_turn_keys = _has_key(first, _SPEAKER_KEYS) and _has_key(first, _TEXT_KEYS)
    has_user_key = _has_key(first, {"user", "human"})
    is_keyed_by_role = has_user_key and _has_key(first, {"assistant", "gpt", "bot"})
    return has_turn_keys or is_keyed_by_role or _has_known_role(first)


def _has_key(item: dict[Any, Any], keys: set[str]) -> bool:
    return any(str(key).lower() in keys for key in item)


def _has_known_role(item: dict[Any, Any]) -> bool:
    speakers = [value for key, value in item.items() if str(key).lower() in _SPEAKER_KEYS]
    return any(str(speaker).lower() in _ROLE_ALIASES for speaker in speakers)


def _normalize_message(column: str, item: dict[Any, Any]) -> dict[str, Any]:
    message = {str(key).lower(): value for key, value in item.items() if value is not None}
    # With its id, a turn that both conversations share would compare as different.
    message.pop("id", None)
    if "role" not in message and {"from", "value"} <= message.keys():
        speaker = str(message.pop("from")).strip().lower()
        if speaker not in _ROLE_ALIASES:
            raise ValueError(
                f"{column} has a ShareGPT turn from {speaker[:40]!r}: use system, human or gpt, "
                "or write the messages with role and content"
            )
        message["role"], message["content"] = speaker, message.pop("value")
    role = message.get("role")
    if not (isinstance(role, str) and {"content", "tool_calls"} & message.keys()):
        keys = ", ".join(map(repr, message))[:200]
        raise ValueError(
            f"each message of {column} needs role and content, or from and value (one has {keys})"
        )
    message["role"] = _ROLE_ALIASES.get(role.strip().lower(), role)
    require_valid_text(column, str(message.get("content")))
    return message
