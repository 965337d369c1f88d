"""The help, completion and usage errors of elasticctl."""

import re

import pytest

from elasticd.ctl import parser
from tests.harness import BIN, need_program, run


def test_every_command_has_examples_and_completes(capsys, tmp_path):
    names = "status top events why logs stacks checkpoint checkpoints drain quarantine release"
    for command in f"{names} pause resume restart stop doctor diagnose report".split():
        with pytest.raises(SystemExit):
            parser.main([command, "--help"])
        assert re.search(rf"(?s)--json.*examples:\n  elasticctl {command}", capsys.readouterr().out)
    script = run(BIN / "elasticctl", "completion", "bash").stdout
    complete = (
        'COMP_WORDS=(elasticctl "$@"); COMP_CWORD=$#; _shtab_elasticctl; echo ${COMPREPLY[@]}'
    )
    for words, completed in ((["quar"], "quarantine"), (["logs", "--fo"], "--follow")):
        shell = run(need_program("bash"), "-c", f"{script}\n{complete}", "-", *words)
        assert shell.stdout.split() == [completed]


def test_every_argument_has_help():
    (commands,) = (a.choices for a in parser.build_parser()._actions if a.metavar == "COMMAND")
    for name, command in commands.items():
        assert command.description, name
        assert [action.dest for action in command._actions if not action.help] == [], name


def test_a_misspelled_command_gets_a_suggestion(capsys):
    assert parser.main(["stauts"]) == 2
    assert "there is no command stauts: did you mean status?" in capsys.readouterr().err
