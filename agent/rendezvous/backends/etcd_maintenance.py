"""Keeps a job from filling etcd's database, and measures how full that is.

etcd keeps every old value until somebody compacts it, and by default nobody does. At its quota it
refuses the writes of all its users. Compaction discards the old values of all users too, and cannot
be undone. So elasticd compacts only an etcd in which every key is its own, and only once it is
filling up: a user who has no key at the moment cannot be seen.
"""

import base64
import contextlib
import logging
import re
from dataclasses import dataclass

from elasticd.agent.aio import TaskSet
from elasticd.agent.rendezvous.backends.base import BackendError
from elasticd.agent.rendezvous.backends.etcd_client import FULL_DATABASE_FIX, EtcdClient, to_base64

log = logging.getLogger(__name__)

_WRITES_PER_CHECK = 100
# A watch that starts before the kept revisions is cancelled, which costs its agent one poll.
_KEPT_REVISIONS = 100
_KEYS_PER_PAGE = 500
_MAX_PAGES = 200
_COMPACTION_RATIO = 0.1
_NEARLY_FULL_RATIO = 0.8


@dataclass(frozen=True)
class DatabaseUsage:
    used_bytes: int
    quota_bytes: int

    @property
    def needs_compaction(self) -> bool:
        return self.used_bytes >= _COMPACTION_RATIO * self.quota_bytes

    @property
    def is_nearly_full(self) -> bool:
        return self.used_bytes >= _NEARLY_FULL_RATIO * self.quota_bytes

    def __str__(self) -> str:
        used_mib, quota_mib = self.used_bytes / 2**20, self.quota_bytes / 2**20
        return f"{used_mib:.1f} MiB of its quota of {quota_mib:.1f} MiB"


class EtcdMaintenance:
    def __init__(self, client: EtcdClient, own_keys: re.Pattern[bytes]) -> None:
        """`own_keys` matches the keys of all of elasticd's jobs."""
        self._client = client
        self._own_keys = own_keys
        self._write_count = 0
        self._has_warned = False
        self._tasks = TaskSet()

    def on_write(self, revision: int) -> None:
        """Starts a check in the background now and then. The first write covers short jobs."""
        is_due = self._write_count % _WRITES_PER_CHECK == 0
        self._write_count += 1
        if is_due and revision > _KEPT_REVISIONS and not self._tasks:
            self._tasks.spawn(self._compact_or_warn(revision - _KEPT_REVISIONS))

    async def may_compact(self) -> bool:
        """Returns whether all keys are elasticd's. False if this user may not list them all."""
        start = b"\0"
        with contextlib.suppress(BackendError, KeyError, TypeError, ValueError):
            for _ in range(_MAX_PAGES):
                # An end of "\0" means that the range has no end.
                request = {"key": to_base64(start), "range_end": to_base64("\0")}
                page = await self._client.call(
                    "kv/range", {**request, "keys_only": True, "limit": _KEYS_PER_PAGE}
                )
                keys = [base64.b64decode(entry["key"]) for entry in page.get("kvs", [])]
                if not all(map(self._own_keys.fullmatch, keys)):
                    return False
                if not (keys and page.get("more")):
                    return True
                start = keys[-1] + b"\0"
        return False

    async def has_been_compacted(self) -> bool:
        """Returns whether the first revision is gone, which shows that somebody compacts."""
        request = {"key": to_base64(self._client.key_prefix + "/"), "revision": 1}
        try:
            await self._client.call("kv/range", request)
        except BackendError as error:
            return "required revision has been compacted" in str(error)
        return False

    async def is_full(self) -> bool:
        """Returns whether etcd refuses writes until an operator disarms its alarm."""
        with contextlib.suppress(BackendError):
            alarms = (await self._client.call("maintenance/alarm", {})).get("alarms", [])
            return any(alarm.get("alarm") == "NOSPACE" for alarm in alarms)
        return False

    async def read_usage(self) -> DatabaseUsage | None:
        """Returns None if etcd has no quota or serves no metrics, the only source before 3.6."""
        metrics = await self._client.read_metrics()
        used = metrics.get("etcd_mvcc_db_total_size_in_use_in_bytes")
        quota = metrics.get("etcd_server_quota_backend_bytes")
        return DatabaseUsage(int(used), int(quota)) if used and quota else None

    async def close(self) -> None:
        await self._tasks.cancel()

    async def _compact_or_warn(self, revision: int) -> None:
        usage = await self.read_usage()
        if not (usage and usage.needs_compaction):
            return
        if await self.may_compact():
            with contextlib.suppress(BackendError):  # another job may have compacted further
                await self._client.call("kv/compaction", {"revision": revision})
        elif usage.is_nearly_full and not self._has_warned:
            self._has_warned = True
            log.warning(
                "%s uses %s, at which no job can restart: %s",
                self._client.name,
                usage,
                FULL_DATABASE_FIX,
            )
