"""Checks the flags about hangs, faults and stragglers."""

import argparse
import re
from difflib import get_close_matches

from elasticd.agent.core.faults import REMEDIES, HealthPolicy, Remedy
from elasticd.errors import UsageError
from elasticd.rendezvous_config import seconds


def health_from(args: argparse.Namespace) -> HealthPolicy:
    return HealthPolicy(
        hang_timeout_s=seconds("--hang-timeout", args.hang_timeout, at_least=1),
        start_timeout_s=seconds("--start-timeout", args.start_timeout, at_least=1),
        stragglers=args.stragglers,
        probation_s=seconds("--probation", args.probation, at_least=0),
        remedies=parse_remedies("--on-fault", ",".join(args.on_fault or ())),
    )


def parse_remedies(setting: str, text: str) -> dict[str, Remedy]:
    remedies = {}
    for item in filter(str.strip, text.split(",")):
        kind, _, remedy = (part.strip().lower() for part in item.partition("="))
        if kind not in REMEDIES and not re.fullmatch(r"xid_[1-9]\d*", kind):
            near = [*get_close_matches(kind, REMEDIES, n=1), "xid_NUMBER"]
            raise UsageError(f"{setting}: there is no fault {kind}: did you mean {near[0]}?")
        if remedy.upper() not in Remedy.__members__:
            names = ", ".join(name.lower() for name in Remedy.__members__)
            raise UsageError(f"{setting} takes KIND=ACTION with one of {names}; not {item!r}")
        remedies[kind] = Remedy[remedy.upper()]
    return remedies
