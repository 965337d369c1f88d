"""The Kubernetes rendezvous backend: a ConfigMap for the cluster state, and a Lease for the leader.

Either object may exist already and be empty, as when a Helm chart has created it.

The API server does not expire a Lease. Each node therefore counts a lease as expired once it has
seen it unchanged for the lease's duration, by its own monotonic clock.
"""

import base64
import contextlib
import hashlib
import logging
import re
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime, timezone

from elasticd.agent.kubernetes.client import CONFIG_MAPS, LEASES, ApiError, Json, KubernetesClient
from elasticd.agent.rendezvous.backends.base import (
    POLL_INTERVAL_S,
    BackendError,
    RendezvousBackend,
    VersionedValue,
)
from elasticd.agent.spec import KubernetesSpec

log = logging.getLogger(__name__)

# This key and the objects' name are stored, so they must not change.
_STATE_KEY = "state"
_DNS_SUBDOMAIN = re.compile(r"[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*")
_MAX_NAME_CHARS = 253
_MAX_VALUE_BYTES = 1 << 20  # Kubernetes's limit for a ConfigMap
_LABELS = {"app.kubernetes.io/managed-by": "elasticd"}
_MIN_LEASE_S = 2
_MAX_LEASE_S = 3600
_LEADER_WATCH_S = 30.0
# What the rendezvous does with the two objects once they exist.
_NEEDED_RIGHTS = {CONFIG_MAPS: ("list", "watch", "patch"), LEASES: ("get", "patch")}


def object_name(job_id: str) -> str:
    """Returns the name of the job's ConfigMap and Lease, which is valid for any id."""
    name = f"elasticd-{job_id}"
    if len(name) <= _MAX_NAME_CHARS and _DNS_SUBDOMAIN.fullmatch(name):
        return name
    digest = hashlib.sha256(job_id.encode(errors="surrogateescape")).hexdigest()[:12]
    return re.sub(r"[^a-z0-9]+", "-", f"{name.lower()[:48]}-{digest}")


@dataclass(frozen=True)
class _ObservedLease:
    holder: str
    renew_time: str  # by the holder's clock, so it is only compared for equality
    expires_at: float  # by this node's monotonic clock


class KubernetesBackend(RendezvousBackend):
    def __init__(self, spec: KubernetesSpec, job_id: str, node_timeout_s: float) -> None:
        self._client = KubernetesClient(spec)
        self._object_name = object_name(job_id)
        self.name = f"the ConfigMap {spec.namespace}/{self._object_name}"
        # A follower first sees the lease some time after the leader has gone silent. The lease is
        # short enough to have expired by the time that the follower times out on that leader.
        self._lease_s = min(max(_MIN_LEASE_S, int(0.6 * node_timeout_s)), _MAX_LEASE_S)
        self._renewed_at = 0.0
        self._lease: _ObservedLease | None = None
        self._list_version = ""
        self._written_value: str | None = None  # in base64
        self._written_versions: deque[str] = deque(maxlen=16)
        self._is_last_writer = False
        self._warnings: set[str] = set()

    async def get_state(self) -> VersionedValue:
        # Forget the lease if this call fails. During an outage its holder cannot renew it either.
        known_lease, self._lease = self._lease, None
        with self._translate_errors():
            config_map = await self._read_config_map()
            value = _stored_value(config_map)
            self._is_last_writer = value is not None and value == self._written_value
            # The lease only holds back other nodes, so the leader has no need to read it.
            lease = None if self._is_last_writer else await self._read_lease(known_lease)
            self._lease = lease
            holder = lease.holder if lease and time.monotonic() < lease.expires_at else ""
            if config_map is None or value is None:
                return VersionedValue(None, "", holder)
            return VersionedValue(base64.b64decode(value), _version_of(config_map), holder)

    async def set_state(self, value: bytes, expected_version: str) -> str | None:
        if len(value) > _MAX_VALUE_BYTES:
            raise BackendError(
                f"the job's state has {len(value)} bytes, and {self.name} can hold "
                f"{_MAX_VALUE_BYTES}: use --rdzv-backend c10d for a job of this size",
                is_permanent=True,
            )
        self._written_value = base64.b64encode(value).decode()
        fields = {"binaryData": {_STATE_KEY: self._written_value}}
        with self._translate_errors():
            if not expected_version and (existing := await self._read_config_map()):
                if _stored_value(existing) is not None:
                    return None
                expected_version = _version_of(existing)
            if expected_version:
                patch = {"metadata": {"resourceVersion": expected_version}, **fields}
                written = await self._client.patch(CONFIG_MAPS, self._object_name, patch)
            else:
                written = await self._client.create(CONFIG_MAPS, self._new_object(fields))
            if written is None:
                return None
            self._written_versions.append(_version_of(written))
            return self._written_versions[-1]

    async def wait_for_change(self) -> None:
        # The lease is read again rather than watched, since a watch would report every renewal.
        wait_s = _LEADER_WATCH_S if self._is_last_writer else self._lease_s / 2
        if self._lease and (left_s := self._lease.expires_at - time.monotonic()) > 0:
            wait_s = min(wait_s, max(left_s, POLL_INTERVAL_S))
        try:
            await self._client.watch(
                CONFIG_MAPS, self._object_name, self._list_version, wait_s, self._is_news
            )
        except ApiError as error:  # the client delays the next watch, and `get_state` catches up
            self._warn_if_permanent("this node polls for changes", error)

    async def renew_lease(self, instance: str) -> None:
        if time.monotonic() < self._renewed_at + self._lease_s / 3:
            return
        self._renewed_at = time.monotonic()
        renew_time = datetime.now(timezone.utc).isoformat(timespec="microseconds")
        spec = {"holderIdentity": instance, "leaseDurationSeconds": self._lease_s}
        fields = {"spec": {**spec, "renewTime": renew_time}}
        with self._translate_errors():
            try:
                if await self._client.patch(LEASES, self._object_name, fields) is None:
                    await self._client.create(LEASES, self._new_object(fields))
            except ApiError as error:
                self._warn_if_permanent("the leader holds no lease", error)
                raise

    async def find_missing_rights(self) -> list[str]:
        """Returns a fix for each right that the service account lacks. Writes nothing."""
        client, name, missing = self._client, self._object_name, []
        with self._translate_errors():
            existing = {
                CONFIG_MAPS: await self._read_config_map(),
                LEASES: await client.get(LEASES, name),
            }
            for resource, verbs in _NEEDED_RIGHTS.items():
                for verb in verbs:
                    if not await client.is_allowed(verb, resource, name):
                        missing.append(client.describe_rule(verb, resource, name))
                if not (existing[resource] or await client.is_allowed("create", resource)):
                    rule = client.describe_rule("create", resource)
                    missing.append(f"create an empty {resource.plural}/{name}, or {rule}")
        return missing

    async def close(self) -> None:
        await self._client.close()

    async def _read_config_map(self) -> Json | None:
        found = await self._client.list_by_name(CONFIG_MAPS, self._object_name)
        self._list_version = _version_of(found)
        return next(iter(found["items"] or ()), None)

    async def _read_lease(self, known: _ObservedLease | None) -> _ObservedLease | None:
        lease = await self._client.get(LEASES, self._object_name)
        spec = lease.get("spec", {}) if lease else {}
        holder, renew_time = spec.get("holderIdentity"), spec.get("renewTime", "")
        if not holder:
            return None
        if known and (known.holder, known.renew_time) == (holder, renew_time):
            return known
        duration_s = min(spec.get("leaseDurationSeconds", self._lease_s), _MAX_LEASE_S)
        return _ObservedLease(holder, renew_time, time.monotonic() + duration_s)

    def _is_news(self, event: Json) -> bool:
        """Returns False for this node's own write, which it has no need to read back."""
        config_map = event.get("object", {})
        value = _stored_value(config_map)
        if value is None or event.get("type") == "DELETED":
            return True
        # The event can arrive before the response to its write, or after the next write.
        version = config_map.get("metadata", {}).get("resourceVersion")
        return value != self._written_value and version not in self._written_versions

    def _new_object(self, fields: Json) -> Json:
        return {"metadata": {"name": self._object_name, "labels": _LABELS}, **fields}

    def _warn_if_permanent(self, consequence: str, error: ApiError) -> None:
        if error.is_permanent and consequence not in self._warnings:
            self._warnings.add(consequence)
            log.warning("%s, because %s", consequence, error)

    @contextlib.contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except ApiError as error:
            raise BackendError(str(error), error.is_permanent, error.is_refused) from None
        except (KeyError, ValueError, TypeError, AttributeError):
            raise BackendError(
                f"{self._client.name} did not send a Kubernetes object: check "
                "KUBERNETES_SERVICE_HOST"
            ) from None


def _stored_value(config_map: Json | None) -> str | None:
    value: str | None = (config_map or {}).get("binaryData", {}).get(_STATE_KEY)
    return value or None


def _version_of(api_object: Json) -> str:
    return str(api_object["metadata"]["resourceVersion"])
