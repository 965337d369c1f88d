"""The process in which rank 0 runs wandb.

Each line of its input is a request in JSON: first the arguments of `wandb.init`, then the values of
each step, and last `null`. The reply to each is a line with an error's text, which is empty after a
success. The process ends after an error.
"""

import json
import os
import sys
from collections.abc import Iterator
from typing import Any


def main() -> None:
    # The original streams are reserved for the requests and replies.
    with open(os.dup(0), "rb") as requests, open(os.dup(1), "wb", buffering=0) as replies:
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)
        try:
            for _ in _serve(map(json.loads, requests)):
                replies.write(b'""\n')
        except Exception as error:
            replies.write(json.dumps(f"{type(error).__name__}: {error}").encode() + b"\n")
            sys.stderr.flush()
            os._exit(1)  # wandb's exit handlers would wait for its server


def _serve(requests: Iterator[Any]) -> Iterator[None]:
    """Carries out the requests, and yields after each."""
    import wandb

    settings = {"console": "off", "quiet": True}
    run = wandb.init(**next(requests), resume="allow", settings=settings)
    # W&B drops entries whose own step counter goes back, so the step is logged as a metric.
    run.define_metric("*", step_metric="step")
    yield
    while (values := next(requests)) is not None:
        run.log(values)
        yield
    run.finish()
    yield


if __name__ == "__main__":
    main()
