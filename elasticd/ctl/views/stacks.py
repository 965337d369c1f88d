from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from elasticd.agent.core.diagnosis.hangs import format_ranks

# Stacks that release 0.1.0 saved have the second path.
_RUNTIME_PATHS = ("/agent/runtime/", "/agent/guest/")
_ELASTICD_PATHS = ("/elasticd/trainer/", *_RUNTIME_PATHS)
_THREAD_BOOTSTRAP_FILES = ("/threading.py", "/concurrent/futures/thread.py")


def group_stacks(ranks: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """By the main thread's stack. The rarest comes first."""
    alike = defaultdict(list)
    for one in sorted(ranks, key=lambda one: one["rank"]):
        frames = one["threads"][0]["frames"] if one["threads"] else []
        alike[repr(_without_runtime_frames(frames)), one["problem"]].append(one)
    return [
        {
            "ranks": [one["rank"] for one in group],
            "nodes": list(dict.fromkeys(one["node"] for one in group)),
            "problem": group[0]["problem"],
            "threads": [
                {**thread, "frames": _without_runtime_frames(thread["frames"])}
                for thread in group[0]["threads"]
                if not _is_elasticd_thread(thread)
            ],
        }
        for group in sorted(alike.values(), key=len)
    ]


def format_stacks(groups: Sequence[dict[str, Any]]) -> Iterator[str]:
    for group in groups:
        problem = f" ({group['problem']})" if group["problem"] else ""
        nodes = ", ".join(group["nodes"][:8]) + (" and more" if group["nodes"][8:] else "")
        yield f"== {format_ranks(group['ranks'])} on {nodes}{problem}"
        # Threads differ between ranks in ways that mean nothing, so only the odd one shows all.
        for thread in group["threads"][: None if len(group["ranks"]) == 1 else 1]:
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
    return thread["name"].startswith("elasticd-") or any(part in entry for part in _ELASTICD_PATHS)
