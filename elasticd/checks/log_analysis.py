"""`elasticctl diagnose`: the root cause in any saved job or kernel log."""

import contextlib
import gzip
import io
import json
import sys
import zlib
from collections.abc import Iterator
from typing import Any, BinaryIO, cast

from elasticd.agent.core.diagnosis import log_patterns


def analyze_log(name: str) -> dict[str, Any]:
    """`-` is the standard input. Lines count from 1."""
    try:
        with contextlib.nullcontext(sys.stdin.buffer) if name == "-" else open(name, "rb") as file:
            found = log_patterns.find_cause_in_log(_numbered_lines(cast(io.BufferedReader, file)))
    except (OSError, zlib.error) as error:
        raise OSError(f"cannot read {name} ({getattr(error, 'strerror', None) or error})") from None
    sign, number, line = found or (
        log_patterns.LogMatch("no_fault_found", log_patterns.NONE),
        None,
        None,
    )
    where = {"line": number, "text": line and line.strip()}
    return {"blame": sign.fault_domain.value, "cause": sign.cause, "xid": sign.xid, **where}


def _numbered_lines(file: io.BufferedReader) -> Iterator[tuple[int, str]]:
    """Numbered as an editor would. Only so much of a line is ever in memory."""
    source = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
    number = 1
    with contextlib.suppress(EOFError):  # an archive that was cut short
        start = source.peek(4)[:4]  # all zeros if the log was truncated under its writer
        encoding = json.detect_encoding(start if any(start) else b"")
        text = io.TextIOWrapper(cast(BinaryIO, source), encoding, errors="replace", newline="\n")
        while piece := text.readline(1 << 16):
            for part in piece.rstrip("\r\n").split("\r"):  # progress bars
                yield number, part
            number += piece.endswith("\n")
