"""The command line of `elasticd run`: torchrun's flags and PET_* variables, and our own."""

import argparse
from collections.abc import Mapping, Sequence
from difflib import get_close_matches
from typing import Any, NoReturn

from elasticd.agent.core.model.faults import HealthPolicy
from elasticd.errors import UsageError

DEFAULT_METRICS_ADDR = "127.0.0.1:9617"
_NO_PET_VARIABLE = ("logs_specs", "numa_binding")  # as in torchrun
_FLAGS_WITH_FLAG_VALUES = ("--resume-add", "--resume-drop")


class _RunArgumentParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message} (see elasticd run --help)")


class RunFlagParser:
    def __init__(self) -> None:
        self.parser = _RunArgumentParser(
            prog="elasticd run",
            usage="%(prog)s [OPTIONS] (SCRIPT | -m MODULE) [ARGS...]",
            description="Runs a training job in the foreground, in place of torchrun. Options "
            "can be spelled with underscores too. torchrun's also come from PET_* variables.",
            allow_abbrev=False,
            add_help=False,
        )
        self.actions: dict[str, argparse.Action] = {}
        self._group = self.parser.add_argument_group("torchrun's options")
        self._add_torchrun_flags()
        self._torchrun_actions = list(dict.fromkeys(self.actions.values()))
        self._group = self.parser.add_argument_group("elasticd's options")
        self._add_elasticd_flags()
        self._group = self.parser.add_argument_group("for a trainer that has its own checkpoints")
        self._add_resume_flags()
        self.parser.set_defaults(job_id=None)

    def parse(self, argv: Sequence[str], env: Mapping[str, str]) -> argparse.Namespace:
        ours, script = self._split_argv(list(argv))
        words = [*self._flags_from_env(env), *ours]
        args = self.parser.parse_args(words)
        args.given = {self.actions[word.partition("=")[0]].dest for word in words}
        if not script:
            raise UsageError("name the script to run: elasticd run [OPTIONS] SCRIPT [ARGS...]")
        args.training_script, *args.training_script_args = script
        return args

    def _split_argv(self, rest: list[str]) -> tuple[list[str], list[str]]:
        """argparse would look into the script's arguments too, and drop or refuse some."""
        ours = []
        while rest and rest[0].startswith("-"):
            word = rest.pop(0)
            if word == "--":
                break
            if word.startswith("--"):
                name, has_value, value = word.partition("=")
            else:
                name, has_value, value = word[:2], word[2:], word[2:].removeprefix("=")
            action = self._find_action(name)
            flag = action.option_strings[-1]
            is_value = rest and (flag in _FLAGS_WITH_FLAG_VALUES or not rest[0].startswith("--"))
            if not has_value and action.nargs != 0 and is_value:
                has_value, value = "=", rest.pop(0)
            ours.append(f"{flag}={value}" if has_value else flag)
        return ours, rest

    def _find_action(self, name: str) -> argparse.Action:
        if name in self.actions:
            return self.actions[name]
        begun = {action for flag, action in self.actions.items() if flag.startswith(name)}
        # An abbreviation that works with torchrun keeps its meaning.
        begun = begun.intersection(self._torchrun_actions) or begun
        if len(begun) == 1:
            return begun.pop()
        known = [flag for flag in self.actions if "_" not in flag]
        near = sorted(action.option_strings[-1].replace("_", "-") for action in begun)
        near = near or get_close_matches(name.replace("_", "-"), known, n=1)
        mend = f"did you mean {' or '.join(near)}?" if near else "see elasticd run --help"
        raise UsageError(f"unknown option {name}: {mend}")

    def _flags_from_env(self, env: Mapping[str, str]) -> list[str]:
        words = []
        for action in self._torchrun_actions:
            variable, flag = f"PET_{action.dest.upper()}", action.option_strings[-1]
            if variable not in env or action.dest in _NO_PET_VARIABLE:
                continue
            if action.nargs != 0:
                words.append(f"{flag}={env[variable]}")
            elif not env[variable].strip().isdigit():
                raise UsageError(f"{variable} must be 0 or 1, not {env[variable]!r}")
            elif int(env[variable]):
                words.append(flag)
        return words

    def _add_flag(self, flags: str, metavar: str | None, help: str, **options: Any) -> None:
        *short, long = flags.split()
        names = [*short, *dict.fromkeys([f"--{long[2:].replace('-', '_')}", long])]
        options = (
            {"metavar": metavar, **options} if metavar else {"action": "store_true", **options}
        )
        action = self._group.add_argument(*names, help=help, **options)
        self.actions |= dict.fromkeys(names, action)
        action.option_strings = [*short, long]  # one spelling is enough for the help

    def _add_torchrun_flags(self) -> None:
        add = self._add_flag
        add("--nnodes", "N", "number of nodes, or MIN:MAX", default="1:1")
        add("--nproc-per-node", "N", "workers on a node: a number, gpu, cpu or auto", default="1")
        add(
            "--rdzv-backend",
            "NAME",
            "static, c10d or etcd (the v3 API)",
            default="static",
            type=str.lower,
        )
        add("--rdzv-endpoint", "HOST:PORT,...", "where the nodes meet", default="")
        add("--rdzv-id", "ID", "the job's name", default="none")
        add("--rdzv-conf", "KEY=VALUE,...", "settings of the rendezvous", default="")
        add("--standalone", None, "one node, on a free port")
        help = "restarts in all (default: while the script resumes and makes progress)"
        add("--max-restarts", "N", help, type=int)
        add(
            "--monitor-interval",
            "SECONDS",
            "no effect: exits are seen at once",
            type=float,
            default=0.1,
        )
        add(
            "--start-method",
            "METHOD",
            "no effect: see --cold",
            default="spawn",
            choices=["spawn", "fork", "forkserver"],
        )
        add("--event-log-handler", "NAME", "console prints each event as JSON", default="null")
        add("--role", "NAME", "the workers' ROLE_NAME", default="default")
        add("-m --module", None, "the script is a module, as with python -m")
        add("--no-python", None, "the script is a program of its own")
        add("--run-path", None, "the script is a Python file, whatever other flags say")
        add("--log-dir", "DIR", "for redirected output and error files, in torchrun's layout")
        add(
            "-r --redirects",
            "STREAMS",
            "to files only: 1 stdout, 2 stderr, 3 both; or 0:1,1:3",
            default="0",
        )
        add("-t --tee", "STREAMS", "to files, and with a prefix to the console", default="0")
        add("--local-ranks-filter", "RANKS", "the ranks to show on the console: 0,1", default="")
        for stream in ("stdout", "stderr"):
            help = f"copy --tee lines with any of these to filtered_{stream}.log"
            add(
                f"--duplicate-{stream}-filters",
                "TEXT,...",
                help,
                type=_parse_comma_list,
                default=[],
            )
        add("--node-rank", "N", "this node's rank: fixed if static, else a wish", type=int)
        add("--master-addr", "HOST", "node 0's address in a static launch", default="127.0.0.1")
        add("--master-port", "PORT", "node 0's port in a static launch", type=int)
        add("--local-addr", "HOST", "the address at which others reach this node")
        add("--logs-specs", "NAME", "only default is supported")
        add(
            "--numa-binding",
            "MODE",
            "not supported",
            choices=["node", "socket", "exclusive", "core-complex"],
        )
        add(
            "--signals-to-handle",
            "SIGNALS",
            "these stop the job, and are passed on to the workers",
            default="SIGTERM,SIGINT,SIGHUP,SIGQUIT",
        )
        add(
            "--shutdown-timeout",
            "SECONDS",
            "from such a signal to SIGKILL (default: 30)",
            type=float,
        )
        add("--virtual-local-rank", None, "each worker sees its own GPU alone, as device 0")

    def _add_elasticd_flags(self) -> None:
        add = self._add_flag
        add("--state-dir", "DIR", "for the control socket, journal and logs (default: one a job)")
        add("--node-name", "NAME", "default: Slurm's node name, else the host name")
        add(
            "--metrics-addr", "HOST:PORT", f"for /metrics, or off (default: {DEFAULT_METRICS_ADDR})"
        )
        add(
            "--node-timeout",
            "SECONDS",
            "a stalled job loses a node that is silent so long (default: 5)",
            default="5",
        )
        add("--node-sizes", "N,...", "the only numbers of nodes to train on (default: any)")
        help = "only nodes with this secret can join (default: ~/.config/elasticd/secret)"
        add("--secret-file", "FILE", help)
        add("--insecure", None, "use no secret: anybody who can reach a node can join the job")
        help = "accept nodes with another script or other arguments; give it to every node"
        add("--allow-different-commands", None, help)
        health = HealthPolicy()
        for flag, default, help in (
            ("--hang-timeout", health.hang_timeout_s, "others wait so long for a blocked rank"),
            ("--start-timeout", health.start_timeout_s, "for a rank's first collective or step"),
            ("--probation", health.probation_s, "a straggler's node stays out so long"),
        ):
            add(flag, "SECONDS", f"{help} (default: {default:g})", default=default)
        add(
            "--stragglers",
            "MODE",
            "off; report, and replace on hardware evidence (default); or replace",
            default=health.stragglers,
            type=str.lower,
            choices=["off", "report", "replace"],
        )
        add("--on-fault", "KIND=ACTION,...", "as in xid_13=ignore,hot=quarantine", action="append")
        add("--on-incident", "COMMAND", "a shell command to run at each incident")
        add("--self-test", "COMMAND", "a shell command that must succeed before this node joins")
        add("--kernel-log", "FILE", "a device or pipe (default: /dev/kmsg)", default="/dev/kmsg")
        add("--snapshot-memory", "SIZE", "the most for snapshots on a node (default: what is free)")
        add(
            "--replica-rate", "SIZE", "sent to a peer in a second, or 0 (default: 1G)", default="1G"
        )
        add("--python", "PATH", "the job's interpreter (default: elasticd's own)")
        add("--function", None, "the script is MODULE:NAME, a function that reads sys.argv")
        add("--cold", None, "never fork workers from the template")
        add(
            "--max-log-size", "SIZE", "for each stream of each rank (default: 128M)", default="128M"
        )
        add("--requeue", None, "under Slurm: once SIGUSR1 has stopped the job, requeue it")
        add("--dry-run", None, "only show the first command, and the one for a restart")
        add("-h --help", None, "show this help", action="help")

    def _add_resume_flags(self) -> None:
        add = self._add_flag
        add("--profile", "NAME", "megatron, lightning, huggingface or deepspeed", type=str.lower)
        add("--checkpoint-dir", "DIR", "where it saves (default: the profile finds that)")
        add("--checkpoint-glob", "PATTERN", "its checkpoints there, as in 'step-*.pt'")
        add("--checkpoint-marker", "FILE", "one that is written last into a checkpoint's folder")
        help = "once this run has saved: a flag to add, as in '--resume ${checkpoint}'"
        add("--resume-add", "WORDS", help, action="append")
        help = "and one to drop, with a word for each of its values: '--init-from PATH'"
        add("--resume-drop", "WORDS", help, action="append")
        add("--last-step", "N", "exit status 0 before this step is a failure", type=int)
        add("--fresh", None, "start from step 0, despite vanished or earlier checkpoints")


def _parse_comma_list(text: str) -> list[str]:
    """A doubled comma is a literal one."""
    return [item.replace("\0", ",") for item in text.replace(",,", "\0").split(",")]
