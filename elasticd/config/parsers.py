import math
import re

from elasticd.errors import UsageError

_MIN_SIZE_BYTES = 1024


def parse_address(setting: str, text: str) -> tuple[str, int]:
    found = re.fullmatch(r"(?:\[([\w:.%-]+)\]|([\w:.-]+)):(\d{1,5})", text.strip())
    if not found or int(found[3]) > 65535:
        raise UsageError(f"{setting}: {text!r} is not HOST:PORT with a port up to 65535")
    return found[1] or found[2], int(found[3])


def parse_size(setting: str, text: str) -> int:
    found = re.fullmatch(r"(\d+) ?([KMG]?)(?:I?B)?", text.strip().upper())
    size = int(found[1]) << (10 * " KMG".index(found[2] or " ")) if found else 0
    if size < _MIN_SIZE_BYTES:
        raise UsageError(f"{setting} takes a size of 1K or more, such as 64M; not {text!r}")
    return size


def parse_seconds(setting: str, value: str | float, at_least: float) -> float:
    try:
        if at_least <= float(value) < math.inf:
            return float(value)
    except ValueError:
        pass
    raise UsageError(f"{setting} takes seconds, from {at_least:g} up; not {value!r}")
