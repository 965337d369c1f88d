"""`elasticctl stacks`: groups the ranks by their stack, and formats each group."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from elasticd.agent.core.diagnosis.rank_text import format_ranks

# Stacks saved by release 0.1.0 have the second path.
_RUNTIME_PATHS = ("/agent/runtime/", "/agent/guest/")
_ELASTICD_PATHS = ("/elasticd/trainer/", *_RUNTIME_PATHS)
_THREAD_BOOTSTRAP_FILES = ("/threading.py", "/concurrent/futures/thread.py")
_MAX_NODE_NAMES = 8


def group_stacks(ranks: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """Groups the ranks by the stack of their main thread. The smallest group comes first."""
    groups = defaultdict(list)
    for stack in sorted(ranks, key=lambda stack: stack["rank"]):
        frames = stack["threads"][0]["frames"] if stack["threads"] else []
        groups[repr(_without_runtime_frames(frames)), stack["problem"]].append(stack)
    return [
        {
            "ranks": [stack["rank"] for stack in group],
            "nodes": list(dict.fromkeys(stack["node"] for stack in group)),
            "problem": group[0]["problem"],
            "threads": [
                {**thread, "frames": _without_runtime_frames(thread["frames"])}
                for thread in group[0]["threads"]
                if not _is_elasticd_thread(thread)
            ],
        }
        for group in sorted(groups.values(), key=len)
    ]


def format_stacks(groups: Sequence[dict[str, Any]]) -> Iterator[str]:
    for group in groups:
        problem = f" ({group['problem']})" if group["problem"] else ""
        nodes = ", ".join(group["nodes"][:_MAX_NODE_NAMES])
        if len(group["nodes"]) > _MAX_NODE_NAMES:
            nodes += " and more"
        yield f"== {format_ranks(group['ranks'])} on {nodes}{problem}"
        # The ranks of a group share only their main thread's stack.
        threads = group["threads"] if len(group["ranks"]) == 1 else group["threads"][:1]
        for thread in threads:
            if "problem" in thread:
                yield f"{thread['name']}: {thread['problem']}"
                continue
            yield f"{thread['name']}, most recent call last:"
            for file, line, function in reversed(thread["frames"]):
                yield f"  {file}:{line} in {function}"
        yield ""


def _without_runtime_frames(frames: list[list[Any]]) -> list[list[Any]]:
    return [frame for frame in frames if not any(path in frame[0] for path in _RUNTIME_PATHS)]


def _is_elasticd_thread(thread: dict[str, Any]) -> bool:
    """Returns whether elasticd started this thread in the worker, judged by its entry function."""
    files = [frame[0] for frame in reversed(thread["frames"])]
    if not (files and files[0].endswith(_THREAD_BOOTSTRAP_FILES)):
        return False
    entry = next((file for file in files if not file.endswith(_THREAD_BOOTSTRAP_FILES)), "")
    return thread["name"].startswith("elasticd-") or any(path in entry for path in _ELASTICD_PATHS)
