"""What a run leaves in its folder, beside the checkpoints. Rank 0 alone writes."""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file

from elasticd.trainer.dpo.config import InputError

_PRINT_EVERY = 10
_BLOCK_BYTES = 1 << 16


class OutputError(Exception):
    pass


class Report:
    def __init__(self, out_dir: Path, max_iters: int, is_writer: bool) -> None:
        self._out_dir = out_dir
        self._max_iters = max_iters
        self._is_writer = is_writer
        try:
            out_dir.mkdir(parents=True, exist_ok=True)
            if is_writer:
                for name in ("metrics.jsonl", "eval.jsonl"):
                    _drop_torn_line(out_dir / name)
                (out_dir / "metrics.jsonl").touch()
        except OSError as error:
            cause = "it is a file" if isinstance(error, FileExistsError) else error.strerror
            raise InputError(
                f"cannot write in {out_dir} ({cause}): choose another --out_dir"
            ) from None

    def say(self, text: str) -> None:
        if self._is_writer:
            print(text, flush=True)

    def step(self, line: dict[str, Any]) -> None:
        self._append("metrics.jsonl", line)
        if line["step"] % _PRINT_EVERY == 0 or line["step"] in (1, self._max_iters):
            self.say(f"step {line['step']}/{self._max_iters}: {_headline(line)}")

    def evaluation(self, line: dict[str, Any]) -> None:
        self._append("eval.jsonl", line)
        self.say(f"held-out pairs at step {line['step']}: {_headline(line)}")

    def export(self, weights: dict[str, torch.Tensor]) -> None:
        if not self._is_writer:
            return
        target = self._out_dir / "final" / "model.safetensors"
        unfinished = target.with_suffix(".unfinished")
        with _writing(target):
            target.parent.mkdir(exist_ok=True)
            try:
                unfinished.touch()
                mode = unfinished.stat().st_mode
                save_file(weights, unfinished)
                with contextlib.suppress(OSError):  # some file systems have no modes
                    unfinished.chmod(mode)  # safetensors makes it private, whatever the umask
                with unfinished.open("rb") as file:
                    os.fsync(file.fileno())
                unfinished.replace(target)
            finally:
                unfinished.unlink(missing_ok=True)
        self.say(f"wrote {target}")

    def _append(self, name: str, line: dict[str, Any]) -> None:
        if self._is_writer:
            with _writing(self._out_dir / name), (self._out_dir / name).open("a") as file:
                file.write(json.dumps(line) + "\n")


def _headline(line: dict[str, Any]) -> str:
    accuracy, margin = line["rewards/accuracies"], line["rewards/margins"]
    return f"loss {line['loss']:.4f}, accuracy {accuracy:.2f}, margin {margin:.3f}"


@contextlib.contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        cause = getattr(error, "strerror", error)
        raise OutputError(
            f"cannot write {path} ({cause}): mend that, and run the same command to resume"
        ) from None


def _drop_torn_line(path: Path) -> None:
    """A kill or a full disk can cut the last line short."""
    with contextlib.suppress(FileNotFoundError), path.open("r+b") as file:
        end = file.seek(0, os.SEEK_END)
        while end:
            start = file.seek(max(0, end - _BLOCK_BYTES))
            last = file.read(end - start).rfind(b"\n")
            end = start + last + 1
            if last >= 0:
                break
        file.truncate(end)
