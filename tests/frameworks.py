"""Runs the commands of a how-to page, and makes the data for TRL's scripts."""

import json
import re
import shlex

from tests.harness import ROOT, SAMPLE

PAGES = ROOT / "docs" / "how-to" / "frameworks"


def code_blocks(page, language):
    """Returns the text of each block in that language, on a page such as `huggingface.md`."""
    return re.findall(rf"(?s)```{language}\n(.*?)```", (PAGES / page).read_text())


def commands(page, program="elasticd run"):
    """Returns the arguments of each command on the page that begins with `program`.

    `Launcher.start` takes them as they are. Its own flags come first, so the page's flags win.
    """
    prefix = program.split()
    lines = "".join(code_blocks(page, "sh")).replace("\\\n", " ").splitlines()
    split_lines = [shlex.split(line, comments=True) for line in lines]
    return [words[len(prefix) :] for words in split_lines if words[: len(prefix)] == prefix]


def offline_environment(folder):
    """Returns the variables that keep Hugging Face's libraries off the network and in `folder`."""
    return {"HF_HOME": str(folder / "hf-home"), "HF_HUB_OFFLINE": "1"}


def make_dataset(directory, kind, count=64):
    """Writes a directory for `--dataset_name`, of the kind `sft` or `dpo`.

    `tests.tiny_models.make(directory, attention_dropout=0.1)` makes a model for it.
    """
    directory.mkdir(parents=True)
    for split, source in (("train", "train.jsonl"), ("test", "val.jsonl")):
        rows = [json.loads(line) for line in (SAMPLE / source).read_text().splitlines()[:count]]
        if kind == "sft":
            rows = [{"text": row["prompt"] + row["chosen"]} for row in rows]
        (directory / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return directory
