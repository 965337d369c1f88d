"""Checks the flags about hangs, faults and stragglers."""

import argparse
import re
from difflib import get_close_matches

from elasticd.agent.core.model.faults import DEFAULT_ACTIONS, FaultAction, HealthPolicy
from elasticd.config.parsers import parse_seconds
from elasticd.errors import UsageError


def build_health_policy(args: argparse.Namespace) -> HealthPolicy:
    return HealthPolicy(
        hang_timeout_s=parse_seconds("--hang-timeout", args.hang_timeout, at_least=1),
        start_timeout_s=parse_seconds("--start-timeout", args.start_timeout, at_least=1),
        stragglers=args.stragglers,
        probation_s=parse_seconds("--probation", args.probation, at_least=0),
        action_overrides=parse_fault_actions("--on-fault", ",".join(args.on_fault or ())),
    )


def parse_fault_actions(setting: str, text: str) -> dict[str, FaultAction]:
    remedies = {}
    for item in filter(str.strip, text.split(",")):
        kind, _, remedy = (part.strip().lower() for part in item.partition("="))
        if kind not in DEFAULT_ACTIONS and not re.fullmatch(r"xid_[1-9]\d*", kind):
            near = [*get_close_matches(kind, DEFAULT_ACTIONS, n=1), "xid_NUMBER"]
            raise UsageError(f"{setting}: there is no fault {kind}: did you mean {near[0]}?")
        if remedy.upper() not in FaultAction.__members__:
            names = ", ".join(name.lower() for name in FaultAction.__members__)
            raise UsageError(f"{setting} takes KIND=ACTION with one of {names}; not {item!r}")
        remedies[kind] = FaultAction[remedy.upper()]
    return remedies
