"""The etcd rendezvous backend: one key for the cluster state, and one for the leader's lease."""

import asyncio
import base64
import contextlib
import re
import time
from collections.abc import Iterator, Sequence
from urllib.parse import quote, urlsplit

from elasticd.agent.rendezvous.backends.base import (
    POLL_INTERVAL_S,
    WATCH_TIMEOUT_S,
    BackendError,
    RendezvousBackend,
    VersionedValue,
)
from elasticd.agent.rendezvous.backends.etcd_client import EtcdClient, to_base64
from elasticd.agent.rendezvous.backends.etcd_maintenance import EtcdMaintenance
from elasticd.agent.spec import Endpoint, EtcdSpec

# These key names are stored, so they must not change.
_STATE_KEY = "record"
_LEADER_KEY = "leader"
_MIN_LEASE_S = 2  # the shortest lease that etcd grants
_MEMBER_LIST_ATTEMPTS = 3


class EtcdBackend(RendezvousBackend):
    def __init__(
        self, endpoints: Sequence[Endpoint], job_id: str, spec: EtcdSpec, node_timeout_s: float
    ) -> None:
        self._client = EtcdClient(endpoints, spec)
        root = self._client.key_prefix
        own_keys = f"{re.escape(root)}/[^/]*/({_STATE_KEY}|{_LEADER_KEY})"
        self.maintenance = EtcdMaintenance(self._client, re.compile(own_keys.encode()))
        prefix = f"{root}/{quote(job_id, safe='', errors='replace')}"
        self.name = f"the key {prefix}/{_STATE_KEY} in {self._client.name}"
        self._state_key = to_base64(f"{prefix}/{_STATE_KEY}")
        self._leader_key = to_base64(f"{prefix}/{_LEADER_KEY}")
        # "0" follows "/" in ASCII, so this range has all keys under the prefix.
        self._key_range = {"key": to_base64(f"{prefix}/"), "range_end": to_base64(f"{prefix}0")}
        # A dead leader's lease should expire before the other nodes time out on that leader.
        self._lease_s = max(_MIN_LEASE_S, int(node_timeout_s) - 1)
        self._lease_id: str | None = None
        self._renewed_at = 0.0
        self._lease_holder = ""
        self._revision = 0

    async def get_state(self) -> VersionedValue:
        response = await self._client.call("kv/range", {**self._key_range, "limit": 16})
        with self._translate_parse_errors():
            self._revision = int(response["header"]["revision"])
            entries = {entry["key"]: entry for entry in response.get("kvs", [])}
            values = {key: base64.b64decode(kv.get("value", "")) for key, kv in entries.items()}
            self._lease_holder = values.get(self._leader_key, b"").decode(errors="replace")
            state = entries.get(self._state_key)
            version = str(state["mod_revision"]) if state else ""
            return VersionedValue(values.get(self._state_key), version, self._lease_holder)

    async def set_state(self, value: bytes, expected_version: str) -> str | None:
        compare = {"key": self._state_key, "target": "MOD", "mod_revision": expected_version or "0"}
        put = {"request_put": {"key": self._state_key, "value": to_base64(value)}}
        response = await self._client.call("kv/txn", {"compare": [compare], "success": [put]})
        if not response.get("succeeded"):
            return None
        with self._translate_parse_errors():
            revision = int(response["header"]["revision"])
        self.maintenance.on_write(revision)
        return str(revision)

    async def wait_for_change(self) -> None:
        request = {**self._key_range, "start_revision": self._revision + 1}
        if not await self._client.watch(request, WATCH_TIMEOUT_S):
            # The watch broke or its revision was compacted. The next `get_state` catches up.
            await asyncio.sleep(POLL_INTERVAL_S)

    async def renew_lease(self, instance: str) -> None:
        if time.monotonic() < self._renewed_at + self._lease_s / 4:
            return
        self._renewed_at = time.monotonic()
        with self._translate_parse_errors():
            if self._lease_id:
                response = await self._client.call("lease/keepalive", {"ID": self._lease_id})
                if int(response["result"].get("TTL", 0)) <= 0:  # the lease has expired
                    self._lease_id = None
            if self._lease_id is None:
                self._lease_holder = ""
                response = await self._client.call("lease/grant", {"TTL": self._lease_s})
                self._lease_id = response["ID"]
        if self._lease_holder != instance:
            put = {"key": self._leader_key, "value": to_base64(instance), "lease": self._lease_id}
            await self._client.call("kv/put", put)
            self._lease_holder = instance

    async def list_server_hosts(self) -> list[str]:
        # A failure is not passed on: a job on one host works without the answer.
        for _ in range(_MEMBER_LIST_ATTEMPTS):
            with contextlib.suppress(BackendError), self._translate_parse_errors():
                members = (await self._client.call("cluster/member/list", {}))["members"]
                kinds = ("clientURLs", "peerURLs")
                urls = [url for kind in kinds for member in members for url in member.get(kind, [])]
                addresses = [urlsplit(url) for url in urls if url.startswith("http")]
                return list(dict.fromkeys(filter(None, (url.hostname for url in addresses))))
        return []

    async def close(self) -> None:
        await self.maintenance.close()
        await self._client.close()

    @contextlib.contextmanager
    def _translate_parse_errors(self) -> Iterator[None]:
        try:
            yield
        except (KeyError, ValueError, TypeError, AttributeError):
            raise BackendError(
                f"{self._client.name} did not send an etcd v3 response: check --rdzv-endpoint"
            ) from None
