"""What a node was told to run, in a form that can be compared with another node's."""

from msgspec import Struct

_MAX_DIFFERENCES = 8
_MAX_VALUE_CHARS = 120


class ScriptOption(Struct, frozen=True):
    name: str  # such as "--lr"; empty for the arguments before the first option
    value: str  # a value that may be a credential is replaced by a keyed digest
    general_value: str  # the same, with a placeholder for the node's own name or address


class LaunchCommand(Struct, frozen=True):
    """A node sends this to the leader while it asks to join. It is never stored."""

    target: str  # such as "train.py" or "-m package.train"
    options: tuple[ScriptOption, ...] = ()
    script_digest: str = ""  # the digest of the script's contents; empty if there is no such file
    # The unfinished run that the node was in before its agent was restarted.
    former_run_id: str = ""


def describe_differences(here: LaunchCommand, job: LaunchCommand) -> list[str]:
    """Describes how the target and the options of `here` differ from those of `job`.

    Options that differ only in the node's name or address are listed only if nothing else differs.
    """
    if here.target != job.target:
        return [f"the script is {here.target} here, {job.target} in the job"]
    differences, node_specific = [], []
    for name in dict.fromkeys(option.name for option in (*here.options, *job.options)):
        ours = [option for option in here.options if option.name == name]
        theirs = [option for option in job.options if option.name == name]
        if [option.value for option in ours] == [option.value for option in theirs]:
            continue
        subject = f"the script's {name}" if name else "the script's argument"
        text = f"{subject} is {_format_values(ours)} here, {_format_values(theirs)} in the job"
        if [one.general_value for one in ours] == [one.general_value for one in theirs]:
            node_specific.append(text)
        else:
            differences.append(text)
    differences = differences or node_specific
    if len(differences) > _MAX_DIFFERENCES:
        return [*differences[:_MAX_DIFFERENCES], f"and {len(differences) - _MAX_DIFFERENCES} more"]
    return differences


def has_different_script(here: LaunchCommand, job: LaunchCommand, run_id: str) -> bool:
    """Returns whether a node that is new to the run has another script under the same name."""
    if here.former_run_id == run_id or not (here.script_digest and job.script_digest):
        return False
    return here.script_digest != job.script_digest


def _format_values(options: list[ScriptOption]) -> str:
    if not options:
        return "unset"
    text = " ".join(option.value for option in options if option.value) or "set"
    return text if len(text) <= _MAX_VALUE_CHARS else f"{text[:_MAX_VALUE_CHARS]}..."
