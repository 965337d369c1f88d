"""Formats text for a terminal: escaping, counts, durations and times."""

import io
import re
import sys
import time

_CONTROL_CHARS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def escape_controls(text: str) -> str:
    """Replaces control characters with escape sequences, so that they cannot affect a terminal."""
    return _CONTROL_CHARS.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def format_count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def describe_tier(tier: str) -> str:
    return "from a peer's memory" if tier == "peer" else f"from {tier}"


def format_duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.2g} s" if 0.001 < seconds < 1 else f"{seconds:.1f} s"
    minutes = round(seconds / 60)
    if minutes < 60:
        return f"{int(seconds // 60)} min {int(seconds % 60)} s"
    days, hours = divmod(minutes // 60, 24)
    return f"{days} d {hours} h" if days else f"{hours} h {minutes % 60} min"


def format_time(unix_time: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(unix_time))


def escape_unencodable_stdout() -> None:
    """Makes stdout escape characters that its encoding lacks, as stderr does by default."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
