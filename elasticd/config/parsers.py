"""Parsers for values that several settings share.

A parser that is given the setting's name raises UsageError. The others raise ValueError, which
`Setting.parse_text` reports.
"""

import math
import re

from elasticd.errors import UsageError

MAX_PORT = 65535
_MIN_SIZE_BYTES = 1024
_BYTES_PER_UNIT = {"": 1, "K": 1 << 10, "M": 1 << 20, "G": 1 << 30}
# The words that torchrun accepts in --rdzv-conf.
_TRUE_WORDS = ("1", "true", "t", "yes", "y")
_FALSE_WORDS = ("0", "false", "f", "no", "n")


def parse_address(setting: str, text: str) -> tuple[str, int]:
    found = re.fullmatch(r"(?:\[([\w:.%-]+)\]|([\w:.-]+)):(\d{1,5})", text.strip())
    if not found or int(found[3]) > MAX_PORT:
        raise UsageError(f"{setting}: {text!r} is not HOST:PORT with a port up to {MAX_PORT}")
    return found[1] or found[2], int(found[3])


def check_port(setting: str, port: int) -> int:
    if not 0 <= port <= MAX_PORT:
        raise UsageError(f"{setting} takes a port from 0 to {MAX_PORT}, not {port}")
    return port


def parse_size(setting: str, value: int | str, allows_zero: bool = False) -> int:
    """Returns the number of bytes in a size such as 64M. The units are powers of 1024."""
    text = str(value).strip()
    if allows_zero and text == "0":
        return 0
    found = re.fullmatch(r"(\d{1,30}) ?([KMG]?)(?:I?B)?", text.upper())
    size = int(found[1]) * _BYTES_PER_UNIT[found[2]] if found else 0
    if size < _MIN_SIZE_BYTES:
        raise UsageError(f"{setting} takes a size of 1K or more, such as 64M, not {text!r}")
    return size


def check_seconds(setting: str, seconds: float, at_least: float) -> float:
    if not at_least <= seconds < math.inf:
        raise UsageError(f"{setting} takes seconds, from {at_least:g} up, not {seconds:g}")
    return seconds


def parse_bool(text: str) -> bool:
    if text.lower() not in (*_TRUE_WORDS, *_FALSE_WORDS):
        raise ValueError(text)
    return text.lower() in _TRUE_WORDS


def split_list(text: str) -> tuple[str, ...]:
    return tuple(text.split(",")) if text else ()


def split_numbers(text: str) -> tuple[int, ...]:
    return tuple(map(int, split_list(text)))


def split_pairs(text: str) -> dict[str, str]:
    """Splits KEY=VALUE,... into a dict. A key without a value gets the empty string."""
    pairs = (item.partition("=") for item in text.split(",") if item.strip())
    return {key.strip(): value.strip() for key, _, value in pairs}


def split_filters(text: str) -> tuple[str, ...]:
    """Splits at commas. As in torchrun, a doubled comma stands for a literal one."""
    return tuple(item.replace("\0", ",") for item in text.replace(",,", "\0").split(","))


def single_item(text: str) -> tuple[str, ...]:
    return (text,)
