"""The verbs of `elasticctl`. A docstring is its help. Late imports make each start fast."""

import argparse
import itertools
import json
import os
import sys
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from elasticd.ctl import client
from elasticd.ctl.wait import send_and_wait
from elasticd.state.event_text import format_event
from elasticd.text import escape_controls, format_count, format_time

Args = argparse.Namespace

_FOLLOW_INTERVAL_S = 0.5


def status(args: Args) -> None:
    """Is it training, how fast, how much work is at risk, and which node is sick."""
    status = client.status(client.find_state_dir(args.state_dir))
    if args.json:
        print(json.dumps(status))
    else:
        from elasticd.ctl.views.status_table import print_status  # rich is slow to import

        print_status(status, args.all)


def top(args: Args) -> None:
    """The status and the last events, live, until Ctrl-C. With --json, one status a line."""
    from elasticd.ctl.views.top import show_live_status

    home = client.find_state_dir(args.state_dir)
    if not args.json:
        show_live_status(home, args.interval, args.count)
        return
    for turn in itertools.islice(itertools.count(), args.count):
        time.sleep(args.interval if turn else 0)
        print(json.dumps(client.status(home)), flush=True)


def report(args: Args) -> None:
    """Write the job's story as one HTML page. Also works after the daemon has exited."""
    from elasticd.ctl.views import report

    facts = report.collect_data(client.find_state_dir(args.state_dir))
    if args.json:
        print(json.dumps(facts))
    elif args.output == "-":
        sys.stdout.buffer.write(report.render_html(facts).encode())
    else:
        Path(args.output).write_bytes(report.render_html(facts).encode())
        print(escape_controls(f"wrote {args.output}"))


def doctor(args: Args) -> None:
    """Check this node before a run, and say how to mend each finding. Exits with 1 on an error."""
    import msgspec

    from elasticd.checks import doctor
    from elasticd.config import job, toml_file
    from elasticd.config.flags import RunFlagParser
    from elasticd.ctl.views import status_table

    if args.config:
        config = toml_file.load(args.config, os.environ)
    else:
        flags = RunFlagParser().parse(
            [*(word for word in args.flags if word != "--"), "--", "-"], os.environ
        )
        flags.training_script = None
        config = job.build_config(flags, os.environ)
    results = doctor.run_checks(doctor.CheckContext(config.job, args.checkpoint_dir))
    if args.json:
        print(json.dumps({"checks": [msgspec.to_builtins(result) for result in results]}))
    else:
        status_table.print_checks([(r.level, r.check, r.text, r.fix) for r in results])
    if errors := sum(result.level == "error" for result in results):
        raise client.ClientError(f"{format_count(errors, 'check')} failed")


def events(args: Args) -> None:
    """What has happened, oldest first. Also works after the daemon has exited."""
    for entry in client.events(client.find_state_dir(args.state_dir)):
        _print_result(args, entry, [f"{format_time(entry['time'])}  {format_event(entry)}"])


def why(args: Args) -> None:
    """How the job ended or why it is paused, and its last incident. Needs no running daemon."""
    from elasticd.ctl.views import incident

    home = client.find_state_dir(args.state_dir)
    is_live = home.is_live()  # asked first: an agent that exits meanwhile has recorded its result
    _print_result(args, *incident.explain_job(client.events(home), is_live))


def logs(args: Args) -> None:
    """The workers' output, from all nodes; after the daemon has exited, from this one."""
    home, ends = client.find_state_dir(args.state_dir), dict[str, int]()
    question = {"rank": args.rank, "generation": args.generation, "lines": args.lines}
    while True:
        goes_on = args.follow and home.is_live()
        _, streams = client.query_nodes(home, "logs", question)
        if not (streams or args.follow):
            raise client.ClientError("there are no such logs: see --rank and --generation")
        for stream in streams:
            ends[stream["key"]] = stream["end"]
            for line in stream["text"].splitlines():
                entry = {"rank": stream["rank"], "stream": stream["stream"], "line": line}
                _print_result(args, entry, [f"[{stream['rank']}] {line}"])
        if not goes_on:
            return
        sys.stdout.flush()
        question["after"] = ends = dict(list(ends.items())[-8192:])
        time.sleep(_FOLLOW_INTERVAL_S)


def stacks(args: Args) -> None:
    """Where every rank is now. Equal stacks are grouped, and the odd one comes first."""
    from elasticd.ctl.views.stacks import format_stacks, group_stacks

    topic = "saved_stacks" if args.saved else "stacks"
    silent, ranks = client.query_nodes(client.find_state_dir(args.state_dir), topic, {})
    if not ranks:
        raise client.ClientError("no stacks were saved" if args.saved else "no worker is running")
    groups = group_stacks(ranks)
    notes = [f"no answer from {', '.join(silent)}"] if silent else []
    _print_result(
        args, {"groups": groups, "silent_nodes": silent}, [*format_stacks(groups), *notes]
    )


def lint(args: Args) -> None:
    """Read a launch script, and give the line and mend of each trap. It never runs the script."""
    import msgspec

    from elasticd.checks import lint_rules, shell_parser

    traps = lint_rules.lint_script(shell_parser.parse_file(args.script))
    lines = [f"{args.script}:{t.line}: {t.level}: {t.text} [{t.rule}]\n    {t.fix}" for t in traps]
    _print_result(
        args,
        {"findings": [msgspec.to_builtins(trap) for trap in traps]},
        lines or ["no traps found"],
    )
    if warnings := sum(trap.level == "warning" for trap in traps):
        raise client.ClientError(format_count(warnings, "warning"))


def exclude(args: Args) -> None:
    """The nodes that your jobs have left in quarantine, as an option for sbatch."""
    from elasticd.state import job_file, registry

    # The login node has run no job, but it shares the home folder with those that have.
    homes = (
        [client.find_state_dir(args.state_dir)]
        if args.state_dir
        else registry.list_state_dirs(on_any_host=True)
    )
    if not homes:
        raise client.DaemonNotRunning(
            "no job is known on any host: name its folder with --state-dir"
        )
    names = job_file.quarantined_nodes(homes)
    _print_result(args, {"nodes": names}, [f"--exclude={','.join(names)}"] if names else [])


def diagnose(args: Args) -> None:
    """The root cause in any saved job or kernel log. It needs no daemon."""
    from elasticd.checks import log_analysis
    from elasticd.ctl.views import incident

    found = log_analysis.analyze_log(args.file)
    xid = "" if found["xid"] is None else f" (Xid {found['xid']})"
    lines = [
        f"{found['cause'].replace('_', ' ')}{xid}; whose fault: {incident.FAULT_DOMAIN_TEXT[found['blame']]}"
    ]
    _print_result(
        args, found, lines + ([f"line {found['line']}: {found['text']}"] if found["line"] else [])
    )


def quarantine(args: Args) -> None:
    """Keep a node out of the job until it is released, also across its restarts."""
    order = {"node": args.node, "reason": args.reason, "force": args.force}
    done = client.send_command(client.find_state_dir(args.state_dir), "quarantine", order)
    _print_result(args, done, [f"node {done['node']} is quarantined"])


def release(args: Args) -> None:
    """End a quarantine. The node takes its self-test, and a fault that is still there shows."""
    done = client.send_command(
        client.find_state_dir(args.state_dir), "release", {"node": args.node}
    )
    _print_result(args, done, [f"node {done['node']} is released"])


def force(args: Args) -> None:
    """Go on without a majority. Only if the missing nodes are down: else two groups train."""
    done = client.send_command(client.find_state_dir(args.state_dir), "force", {})
    _print_result(args, done, ["this node now leads the job"])


def checkpoint(args: Args) -> None:
    """Save the next step to disk. With --to, save it in another directory than the job's."""
    _run_control_command(
        args, "checkpoint", "step {step} is in {directory}" if args.to else "step {step} is on disk"
    )


def drain(args: Args) -> None:
    """Have a node hand its shards over and exit with 75. The job goes on without losing a step."""
    _run_control_command(args, "drain", "node {node} has left the job")


def pause(args: Args) -> None:
    """Save, and stop the workers until `resume`. Their GPUs are free meanwhile."""
    _run_control_command(args, "pause", "the job is paused")


def resume(args: Args) -> None:
    """Go on after `pause`."""
    _run_control_command(args, "resume", "the job is running")


def restart(args: Args) -> None:
    """Start the workers anew, as after a change of the code. A Checkpointer loses no step."""
    _run_control_command(args, "restart", "the job is running")


def stop(args: Args) -> None:
    """Save, and have every node exit with 75. The same command line resumes the job."""
    _run_control_command(args, "stop", "the job has stopped")


def _run_control_command(args: Args, verb: str, outcome: str) -> None:
    given = vars(args)
    details = {"node": given.get("node"), "force": given.get("force", False)}
    if given.get("to"):
        details["to"] = os.path.abspath(given["to"])
    done = send_and_wait(client.find_state_dir(args.state_dir), verb, details, args.timeout)
    lines = [outcome.format(**done) if args.timeout else "the job has the order"]
    if details["force"] and done.get("reason"):  # it says what was lost, or where a copy is
        lines = [f"{lines[0]}: {done['reason']}"]
    _print_result(args, done, lines)


def checkpoints(args: Args) -> None:
    """List, verify or export the checkpoints on disk. Given a directory, it needs no daemon."""
    from elasticd.ctl import checkpoints

    directory = args.directory or checkpoints.find_checkpoint_dir(
        client.find_state_dir(args.state_dir)
    )
    request = {key: vars(args)[key] for key in ("step", "verify", "export", "object")}
    entries = checkpoints.run_tool(request | {"directory": directory})
    lines = [*map(checkpoints.format_checkpoint, entries)] or [f"{directory} has no checkpoints"]
    _print_result(args, {"checkpoints": entries}, lines)
    if args.verify and (damaged := sum(bool(entry["problem"]) for entry in entries)):
        raise client.ClientError(f"{damaged} of {len(entries)} checkpoints cannot be restored")


def _print_result(args: Args, document: Any, lines: Iterable[str]) -> None:
    print(json.dumps(document) if args.json else escape_controls("\n".join(lines)))
