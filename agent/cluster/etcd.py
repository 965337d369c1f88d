"""The store on etcd: the job's record under one key, and its leader's lease on another."""

import asyncio
import base64
import contextlib
import time
from collections.abc import Iterator, Sequence
from urllib.parse import quote

from elasticd.agent.cluster.etcd_gateway import Gateway
from elasticd.agent.cluster.store import POLL_S, WAIT_S, Reading, Store, StoreError
from elasticd.agent.spec import Endpoint, EtcdSpec

_MIN_LEASE_S = 2  # etcd grants no less


def _text(data: bytes) -> str:
    return base64.b64encode(data).decode()


class EtcdStore(Store):
    def __init__(
        self, endpoints: Sequence[Endpoint], job_id: str, spec: EtcdSpec, node_timeout_s: float
    ) -> None:
        self._gateway = Gateway(endpoints, spec)
        folder = (
            f"{spec.key_prefix.rstrip('/')}/{quote(job_id, safe='', errors='replace')}".encode()
        )
        self.name = f"the key {folder.decode()}/record in {self._gateway.name}"
        self._record, self._leader = _text(folder + b"/record"), _text(folder + b"/leader")
        self._both = {"key": _text(folder + b"/"), "range_end": _text(folder + b"0")}
        # It should have ended by the time that the other nodes give the leader up.
        self._lease_s = max(_MIN_LEASE_S, int(node_timeout_s) - 1)
        self._lease: str | None = None
        self._renewed_at = 0.0
        self._attendant = ""
        self._revision = 0

    async def read(self) -> Reading:
        answer = await self._gateway.call("kv/range", {**self._both, "limit": 16})
        with self._parsing():
            self._revision = int(answer["header"]["revision"])
            found = {entry["key"]: entry for entry in answer.get("kvs", [])}
            values = {key: base64.b64decode(entry.get("value", "")) for key, entry in found.items()}
            self._attendant = values.get(self._leader, b"").decode(errors="replace")
            version = str(found[self._record]["mod_revision"]) if self._record in found else ""
            return Reading(values.get(self._record), version, self._attendant)

    async def swap(self, version: str, value: bytes) -> str | None:
        unchanged = {"key": self._record, "target": "MOD", "mod_revision": version or "0"}
        put = {"request_put": {"key": self._record, "value": _text(value)}}
        answer = await self._gateway.call("kv/txn", {"compare": [unchanged], "success": [put]})
        with self._parsing():
            return str(answer["header"]["revision"]) if answer.get("succeeded") else None

    async def wait(self) -> None:
        """A broken or compacted watch needs no mending: the next `read` begins afresh."""
        request = {**self._both, "start_revision": self._revision + 1}
        if not await self._gateway.watch(request, WAIT_S):
            await asyncio.sleep(POLL_S)

    async def attend(self, instance: str) -> None:
        if time.monotonic() < self._renewed_at + self._lease_s / 4:
            return
        self._renewed_at = time.monotonic()
        with self._parsing():
            if self._lease:
                answer = await self._gateway.call("lease/keepalive", {"ID": self._lease})
                if int(answer["result"].get("TTL", 0)) <= 0:  # it has expired
                    self._lease = None
            if self._lease is None:
                self._attendant = ""
                self._lease = (await self._gateway.call("lease/grant", {"TTL": self._lease_s}))[
                    "ID"
                ]
        if self._attendant != instance:
            put = {"key": self._leader, "value": _text(instance.encode()), "lease": self._lease}
            await self._gateway.call("kv/put", put)
            self._attendant = instance

    async def close(self) -> None:
        await self._gateway.close()

    @contextlib.contextmanager
    def _parsing(self) -> Iterator[None]:
        try:
            yield
        except (KeyError, ValueError, TypeError, AttributeError):
            raise StoreError(f"{self._gateway.name} does not answer as etcd v3 would") from None
