"""A client for the JSON gateway of etcd's v3 API, with failover, TLS and passwords.

In the gateway's JSON, bytes are base64, 64-bit numbers are strings, and false or zero is omitted.
"""

import asyncio
import base64
import contextlib
import errno
import json
import re
import ssl
from collections.abc import AsyncIterator, Sequence
from typing import Any, NamedTuple

import aiohttp

from elasticd.agent import net
from elasticd.agent.aio import read_limited
from elasticd.agent.rendezvous.backends.base import BackendError
from elasticd.agent.spec import Endpoint, EtcdSpec
from elasticd.agent.transport.codec import MAX_MESSAGE_BYTES

Json = dict[str, Any]

_TIMEOUT_S = 2.0
# A login costs the server a bcrypt hash, and all nodes of a job log in at the same moment.
_LOGIN_TIMEOUT_S = 30.0
_MAX_RESPONSE_BYTES = 4 * MAX_MESSAGE_BYTES
_MAX_ERROR_CHARS = 200
# Without this header, a member that has lost its quorum keeps a call or a watch waiting.
_NEEDS_LEADER = {"Grpc-Metadata-hasleader": "true"}
_REQUEST_ERRORS = (
    aiohttp.ClientError,
    aiohttp.http.HttpProcessingError,
    OSError,
    ValueError,
    KeyError,
    asyncio.TimeoutError,
)

AUTO_COMPACTION_FLAG = "--auto-compaction-retention=1h"
FULL_DATABASE_FIX = (
    "run `etcdctl compact REVISION` with the revision from `etcdctl endpoint status -w json`, then "
    "`etcdctl defrag --cluster` and `etcdctl alarm disarm`, and start etcd with "
    f"{AUTO_COMPACTION_FLAG}"
)
_LOGIN_FIX = "see user and password_file in --rdzv-conf"
_SIZE_FIX = "raise etcd's --max-request-bytes to 8388608"


class _KnownRejection(NamedTuple):
    fix: str
    is_permanent: bool = False


# The keys are fragments of etcd's messages. Its status codes do not tell these cases from others.
_KNOWN_REJECTIONS = {
    "authentication failed": _KnownRejection(_LOGIN_FIX, True),
    "permission denied": _KnownRejection(_LOGIN_FIX, True),
    "user name is empty": _KnownRejection(_LOGIN_FIX, True),
    "CommonName": _KnownRejection(
        "etcd's JSON gateway cannot log in by certificate, so use a client certificate that has no "
        f"common name, and {_LOGIN_FIX}",
        True,
    ),
    "database space exceeded": _KnownRejection(f"its database is full, so {FULL_DATABASE_FIX}"),
    "request is too large": _KnownRejection(_SIZE_FIX, True),
    "message larger than max": _KnownRejection(_SIZE_FIX, True),
    "404 page not found": _KnownRejection(
        "it serves no v3 JSON gateway, so set `enable-grpc-gateway: true` in its config file, and "
        "check that the endpoint is the client port of etcd 3.4 or later, and not a gRPC proxy"
    ),
}
_STALE_TOKEN = ("invalid auth token", "revision of auth store is old", "user name is empty")


class _EtcdRejection(ValueError):
    """etcd answered with an error. The text is etcd's own message."""


def to_base64(data: str | bytes) -> str:
    return base64.b64encode(data.encode() if isinstance(data, str) else data).decode()


def tls_context(spec: EtcdSpec) -> ssl.SSLContext:
    context = ssl.create_default_context(cafile=spec.ca_cert)
    if spec.ssl_cert:
        context.load_cert_chain(spec.ssl_cert, spec.ssl_cert_key, password="")
    return context


class EtcdClient:
    def __init__(self, endpoints: Sequence[Endpoint], spec: EtcdSpec) -> None:
        self._addresses = [net.join_address(*endpoint) for endpoint in endpoints]
        self.name = f"etcd at {', '.join(self._addresses)}"
        self.key_prefix = spec.key_prefix.rstrip("/")
        self._spec = spec
        self._current_member = 0
        self._token: str | None = None
        self._login_lock = asyncio.Lock()
        connector = aiohttp.TCPConnector(ssl=tls_context(spec) if spec.tls else True)
        self._session = aiohttp.ClientSession(connector=connector, headers=_NEEDS_LEADER)

    async def call(self, path: str, request: Json) -> Json:
        """Tries each member once, starting with the one that answered last."""
        errors: dict[str, BaseException] = {}  # by address
        first = self._current_member
        for offset in range(len(self._addresses)):
            member = (first + offset) % len(self._addresses)
            try:
                response = await self._call_with_token(member, path, request)
            except _REQUEST_ERRORS as error:
                errors[self._addresses[member]] = error
            else:
                self._current_member = member
                return response
        addresses_by_cause: dict[str, list[str]] = {}
        for address, failure in errors.items():
            addresses_by_cause.setdefault(_describe_error(failure), []).append(address)
        problems = [f"{', '.join(found)} ({cause})" for cause, found in addresses_by_cause.items()]
        raise BackendError(
            f"cannot use etcd at {', '.join(problems)}",
            is_permanent=all(map(_is_permanent, errors.values())),
            is_refused=all(map(_is_refused, errors.values())),
        )

    async def watch(self, request: Json, timeout_s: float) -> bool:
        """Waits for the first event or the timeout. Returns False if the watch failed instead."""
        try:
            body = {"create_request": request}
            async with self._open(self._current_member, "v3/watch", body, timeout_s) as response:
                created = json.loads(await response.content.readline())["result"]
                # An event holds the whole value, so only its arrival is awaited. If what arrives
                # is a cancellation or an error instead, the caller's next read deals with it.
                return not created.get("canceled") and bool(await response.content.readany())
        except asyncio.TimeoutError:
            return True
        except _REQUEST_ERRORS:
            return False

    async def read_metrics(self) -> dict[str, float]:
        """Returns a member's metrics that have no labels, or nothing if it does not serve them."""
        with contextlib.suppress(*_REQUEST_ERRORS):
            async with self._open(self._current_member, "metrics", None, _TIMEOUT_S) as response:
                text = (
                    await read_limited(response.content.iter_any(), _MAX_RESPONSE_BYTES)
                ).decode()
            samples = re.findall(r"^(\w+) ([\d.e+]+)$", text, re.MULTILINE)
            return {name: float(value) for name, value in samples}
        return {}

    async def close(self) -> None:
        await self._session.close()

    async def _call_with_token(self, member: int, path: str, request: Json) -> Json:
        """Logs in only when the member asks, so that a frozen one never gets the long timeout."""
        used_token = self._token
        try:
            return await self._request(member, path, request)
        except _EtcdRejection as error:
            if not (self._spec.user and any(words in str(error) for words in _STALE_TOKEN)):
                raise
        async with self._login_lock:
            if self._token == used_token:  # otherwise a concurrent call has just logged in
                await self._log_in(member)
        return await self._request(member, path, request)

    async def _log_in(self, member: int) -> None:
        self._token = None
        login = {"name": self._spec.user, "password": self._spec.password}
        try:
            answer = await self._request(member, "auth/authenticate", login, _LOGIN_TIMEOUT_S)
            self._token = answer["token"]
        except _EtcdRejection as error:
            if "authentication is not enabled" not in str(error):
                raise

    async def _request(
        self, member: int, path: str, request: Json, timeout_s: float = _TIMEOUT_S
    ) -> Json:
        async with self._open(member, f"v3/{path}", request, timeout_s) as response:
            body = await read_limited(response.content.iter_any(), _MAX_RESPONSE_BYTES)
            if response.status != 200:
                raise _EtcdRejection(_error_message(body))
            answer = json.loads(body)
            if not isinstance(answer, dict) or "error" in answer:
                raise _EtcdRejection(_error_message(body))
            return answer

    @contextlib.asynccontextmanager
    async def _open(
        self, member: int, path: str, request: Json | None, timeout_s: float
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        method = "GET" if request is None else "POST"
        url = f"{'https' if self._spec.tls else 'http'}://{self._addresses[member]}/{path}"
        headers = {"Authorization": self._token} if self._token else {}
        timeout = aiohttp.ClientTimeout(total=timeout_s, ceil_threshold=60)
        async with self._session.request(
            method, url, json=request, headers=headers, timeout=timeout, allow_redirects=False
        ) as response:
            yield response


def _error_message(body: bytes) -> str:
    with contextlib.suppress(ValueError, KeyError, TypeError):
        answer = json.loads(body)
        # A streaming call, such as a lease's renewal, nests its error.
        status = answer if "message" in answer else answer["error"]
        return str(status["message"])[:_MAX_ERROR_CHARS]
    return body[:_MAX_ERROR_CHARS].decode(errors="replace").strip()


def _find_known_rejection(error: BaseException) -> _KnownRejection | None:
    message = str(error) if isinstance(error, _EtcdRejection) else ""
    return next((known for words, known in _KNOWN_REJECTIONS.items() if words in message), None)


def _describe_error(error: BaseException) -> str:
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        return "its certificate is not trusted: see ca_cert in --rdzv-conf"
    if isinstance(error, aiohttp.ClientSSLError | ssl.SSLError) or "SSL" in str(error):
        return "TLS failed: see protocol, ssl_cert and ssl_cert_key in --rdzv-conf"
    if isinstance(error, aiohttp.ClientConnectorError):
        return net.describe_error(error.os_error)
    if known := _find_known_rejection(error):
        return f"{error}: {known.fix}"
    return net.describe_error(error)


def _is_permanent(error: BaseException) -> bool:
    if known := _find_known_rejection(error):
        return known.is_permanent
    return isinstance(error, aiohttp.ClientConnectorCertificateError)


def _is_refused(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno == errno.ECONNREFUSED
