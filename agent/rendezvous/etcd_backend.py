"""The store on etcd: the job's record under one key, and its leader's lease on another."""

import asyncio
import base64
import contextlib
import time
from collections.abc import Iterator, Sequence
from urllib.parse import quote

from elasticd.agent.rendezvous.backend import (
    POLL_INTERVAL_S,
    WATCH_TIMEOUT_S,
    BackendError,
    RendezvousBackend,
    VersionedValue,
)
from elasticd.agent.rendezvous.etcd_client import EtcdClient
from elasticd.agent.spec import Endpoint, EtcdSpec

_MIN_LEASE_S = 2  # etcd grants no less


def _to_base64(data: bytes) -> str:
    return base64.b64encode(data).decode()


class EtcdBackend(RendezvousBackend):
    def __init__(
        self, endpoints: Sequence[Endpoint], job_id: str, spec: EtcdSpec, node_timeout_s: float
    ) -> None:
        self._client = EtcdClient(endpoints, spec)
        folder = (
            f"{spec.key_prefix.rstrip('/')}/{quote(job_id, safe='', errors='replace')}".encode()
        )
        self.name = f"the key {folder.decode()}/record in {self._client.name}"
        self._state_key, self._leader_key = (
            _to_base64(folder + b"/record"),
            _to_base64(folder + b"/leader"),
        )
        self._key_range = {"key": _to_base64(folder + b"/"), "range_end": _to_base64(folder + b"0")}
        # It should have ended by the time that the other nodes give the leader up.
        self._lease_s = max(_MIN_LEASE_S, int(node_timeout_s) - 1)
        self._lease_id: str | None = None
        self._renewed_at = 0.0
        self._lease_holder = ""
        self._revision = 0

    async def read(self) -> VersionedValue:
        answer = await self._client.call("kv/range", {**self._key_range, "limit": 16})
        with self._translate_parse_errors():
            self._revision = int(answer["header"]["revision"])
            found = {entry["key"]: entry for entry in answer.get("kvs", [])}
            values = {key: base64.b64decode(entry.get("value", "")) for key, entry in found.items()}
            self._lease_holder = values.get(self._leader_key, b"").decode(errors="replace")
            version = (
                str(found[self._state_key]["mod_revision"]) if self._state_key in found else ""
            )
            return VersionedValue(values.get(self._state_key), version, self._lease_holder)

    async def compare_and_set(self, version: str, value: bytes) -> str | None:
        unchanged = {"key": self._state_key, "target": "MOD", "mod_revision": version or "0"}
        put = {"request_put": {"key": self._state_key, "value": _to_base64(value)}}
        answer = await self._client.call("kv/txn", {"compare": [unchanged], "success": [put]})
        with self._translate_parse_errors():
            return str(answer["header"]["revision"]) if answer.get("succeeded") else None

    async def wait_for_change(self) -> None:
        """A broken or compacted watch needs no mending: the next `read` begins afresh."""
        request = {**self._key_range, "start_revision": self._revision + 1}
        if not await self._client.watch(request, WATCH_TIMEOUT_S):
            await asyncio.sleep(POLL_INTERVAL_S)

    async def renew_lease(self, instance: str) -> None:
        if time.monotonic() < self._renewed_at + self._lease_s / 4:
            return
        self._renewed_at = time.monotonic()
        with self._translate_parse_errors():
            if self._lease_id:
                answer = await self._client.call("lease/keepalive", {"ID": self._lease_id})
                if int(answer["result"].get("TTL", 0)) <= 0:  # it has expired
                    self._lease_id = None
            if self._lease_id is None:
                self._lease_holder = ""
                self._lease_id = (await self._client.call("lease/grant", {"TTL": self._lease_s}))[
                    "ID"
                ]
        if self._lease_holder != instance:
            put = {
                "key": self._leader_key,
                "value": _to_base64(instance.encode()),
                "lease": self._lease_id,
            }
            await self._client.call("kv/put", put)
            self._lease_holder = instance

    async def close(self) -> None:
        await self._client.close()

    @contextlib.contextmanager
    def _translate_parse_errors(self) -> Iterator[None]:
        try:
            yield
        except (KeyError, ValueError, TypeError, AttributeError):
            raise BackendError(f"{self._client.name} does not answer as etcd v3 would") from None
