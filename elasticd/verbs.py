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

from elasticd import client
from elasticd.narrate import narrate
from elasticd.steer import steer
from elasticd.text import count, moment, printable

Args = argparse.Namespace

_FOLLOW_S = 0.5


def status(args: Args) -> None:
    """Is it training, how fast, how much work is at risk, and which node is sick."""
    status = client.status(client.locate(args.state_dir))
    if args.json:
        print(json.dumps(status))
    else:
        from elasticd.status_table import print_status  # rich is slow to import

        print_status(status, args.all)


def top(args: Args) -> None:
    """The status and the last events, live, until Ctrl-C. With --json, one status a line."""
    from elasticd import live_view

    home = client.locate(args.state_dir)
    if not args.json:
        live_view.watch(home, args.interval, args.count)
        return
    for turn in itertools.islice(itertools.count(), args.count):
        time.sleep(args.interval if turn else 0)
        print(json.dumps(client.status(home)), flush=True)


def report(args: Args) -> None:
    """Write the job's story as one HTML page. Also works after the daemon has exited."""
    from elasticd import report

    facts = report.gather(client.locate(args.state_dir))
    if args.json:
        print(json.dumps(facts))
    elif args.output == "-":
        sys.stdout.buffer.write(report.render(facts).encode())
    else:
        Path(args.output).write_bytes(report.render(facts).encode())
        print(printable(f"wrote {args.output}"))


def doctor(args: Args) -> None:
    """Check this node before a run, and say how to mend each finding. Exits with 1 on an error."""
    from dataclasses import asdict

    from elasticd import config_file, doctor, run_config, run_flags, status_table

    if args.config:
        config = config_file.load(args.config, os.environ)
    else:
        flags = run_flags.Flags().parse(
            [*(word for word in args.flags if word != "--"), "--", "-"], os.environ
        )
        flags.training_script = None
        config = run_config.config_from(flags, os.environ)
    results = doctor.examine(doctor.Patient(config.job, args.checkpoint_dir))
    if args.json:
        print(json.dumps({"checks": [asdict(result) for result in results]}))
    else:
        status_table.print_checks([(r.level, r.check, r.text, r.mend) for r in results])
    if errors := sum(result.level == "error" for result in results):
        raise client.ClientError(f"{count(errors, 'check')} failed")


def events(args: Args) -> None:
    """What has happened, oldest first. Also works after the daemon has exited."""
    for entry in client.events(client.locate(args.state_dir)):
        _show(args, entry, [f"{moment(entry['time'])}  {narrate(entry)}"])


def why(args: Args) -> None:
    """How the job ended or why it is paused, and its last incident. Needs no running daemon."""
    from elasticd import explain

    home = client.locate(args.state_dir)
    is_live = home.is_live()  # asked first: an agent that exits meanwhile has recorded its result
    _show(args, *explain.answer_why(client.events(home), is_live))


def logs(args: Args) -> None:
    """The workers' output, from all nodes; after the daemon has exited, from this one."""
    home, ends = client.locate(args.state_dir), dict[str, int]()
    question = {"rank": args.rank, "generation": args.generation, "lines": args.lines}
    while True:
        goes_on = args.follow and home.is_live()
        _, streams = client.gather(home, "logs", question)
        if not (streams or args.follow):
            raise client.ClientError("there are no such logs: see --rank and --generation")
        for stream in streams:
            ends[stream["key"]] = stream["end"]
            for line in stream["text"].splitlines():
                entry = {"rank": stream["rank"], "stream": stream["stream"], "line": line}
                _show(args, entry, [f"[{stream['rank']}] {line}"])
        if not goes_on:
            return
        sys.stdout.flush()
        question["after"] = ends = dict(list(ends.items())[-8192:])
        time.sleep(_FOLLOW_S)


def stacks(args: Args) -> None:
    """Where every rank is now. Equal stacks are grouped, and the odd one comes first."""
    from elasticd import explain

    topic = "saved_stacks" if args.saved else "stacks"
    silent, ranks = client.gather(client.locate(args.state_dir), topic, {})
    if not ranks:
        raise client.ClientError("no stacks were saved" if args.saved else "no worker is running")
    groups = explain.group_stacks(ranks)
    notes = [f"no answer from {', '.join(silent)}"] if silent else []
    _show(args, {"groups": groups, "silent_nodes": silent}, [*explain.stacks(groups), *notes])


def lint(args: Args) -> None:
    """Read a launch script, and give the line and mend of each trap. It never runs the script."""
    from dataclasses import asdict

    from elasticd.lint import rules, shell

    traps = rules.find(shell.read(args.script))
    lines = [f"{args.script}:{t.line}: {t.level}: {t.text} [{t.rule}]\n    {t.mend}" for t in traps]
    _show(args, {"findings": [asdict(trap) for trap in traps]}, lines or ["no traps found"])
    if warnings := sum(trap.level == "warning" for trap in traps):
        raise client.ClientError(count(warnings, "warning"))


def exclude(args: Args) -> None:
    """The nodes that your jobs have left in quarantine, as an option for sbatch."""
    from elasticd import registry, storage

    # The login node has run no job, but it shares the home folder with those that have.
    homes = [client.locate(args.state_dir)] if args.state_dir else registry.known(on_any_host=True)
    if not homes:
        raise client.NotRunning("no job is known on any host: name its folder with --state-dir")
    names = storage.quarantined(homes)
    _show(args, {"nodes": names}, [f"--exclude={','.join(names)}"] if names else [])


def diagnose(args: Args) -> None:
    """The root cause in any saved job or kernel log. It needs no daemon."""
    from elasticd import diagnose, explain

    found = diagnose.diagnose(args.file)
    xid = "" if found["xid"] is None else f" (Xid {found['xid']})"
    lines = [
        f"{found['cause'].replace('_', ' ')}{xid}; whose fault: {explain.WHOSE[found['blame']]}"
    ]
    _show(
        args, found, lines + ([f"line {found['line']}: {found['text']}"] if found["line"] else [])
    )


def quarantine(args: Args) -> None:
    """Keep a node out of the job until it is released, also across its restarts."""
    order = {"node": args.node, "reason": args.reason, "force": args.force}
    done = client.order(client.locate(args.state_dir), "quarantine", order)
    _show(args, done, [f"node {done['node']} is quarantined"])


def release(args: Args) -> None:
    """End a quarantine. The node takes its self-test, and a fault that is still there shows."""
    done = client.order(client.locate(args.state_dir), "release", {"node": args.node})
    _show(args, done, [f"node {done['node']} is released"])


def force(args: Args) -> None:
    """Go on without a majority. Only if the missing nodes are down: else two groups train."""
    done = client.order(client.locate(args.state_dir), "force", {})
    _show(args, done, ["this node now leads the job"])


def checkpoint(args: Args) -> None:
    """Save the next step to disk. With --to, save it in another directory than the job's."""
    _steer(
        args, "checkpoint", "step {step} is in {directory}" if args.to else "step {step} is on disk"
    )


def drain(args: Args) -> None:
    """Have a node hand its shards over and exit with 75. The job goes on without losing a step."""
    _steer(args, "drain", "node {node} has left the job")


def pause(args: Args) -> None:
    """Save, and stop the workers until `resume`. Their GPUs are free meanwhile."""
    _steer(args, "pause", "the job is paused")


def resume(args: Args) -> None:
    """Go on after `pause`."""
    _steer(args, "resume", "the job is running")


def restart(args: Args) -> None:
    """Start the workers anew, as after a change of the code. A Checkpointer loses no step."""
    _steer(args, "restart", "the job is running")


def stop(args: Args) -> None:
    """Save, and have every node exit with 75. The same command line resumes the job."""
    _steer(args, "stop", "the job has stopped")


def _steer(args: Args, verb: str, outcome: str) -> None:
    given = vars(args)
    details = {"node": given.get("node"), "force": given.get("force", False)}
    if given.get("to"):
        details["to"] = os.path.abspath(given["to"])
    done = steer(client.locate(args.state_dir), verb, details, args.timeout)
    lines = [outcome.format(**done) if args.timeout else "the job has the order"]
    if details["force"] and done.get("reason"):  # it says what was lost, or where a copy is
        lines = [f"{lines[0]}: {done['reason']}"]
    _show(args, done, lines)


def checkpoints(args: Args) -> None:
    """List, verify or export the checkpoints on disk. Given a directory, it needs no daemon."""
    from elasticd import checkpoints

    directory = args.directory or checkpoints.directory_of(client.locate(args.state_dir))
    request = {key: vars(args)[key] for key in ("step", "verify", "export", "object")}
    entries = checkpoints.ask(request | {"directory": directory})
    lines = [*map(checkpoints.line, entries)] or [f"{directory} has no checkpoints"]
    _show(args, {"checkpoints": entries}, lines)
    if args.verify and (damaged := sum(bool(entry["problem"]) for entry in entries)):
        raise client.ClientError(f"{damaged} of {len(entries)} checkpoints cannot be restored")


def _show(args: Args, document: Any, lines: Iterable[str]) -> None:
    print(json.dumps(document) if args.json else printable("\n".join(lines)))
