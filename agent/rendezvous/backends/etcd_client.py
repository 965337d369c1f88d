"""A client for the JSON gateway of etcd's v3 API, with failover, TLS and passwords.

In the gateway's JSON, bytes are base64, 64-bit numbers are strings, and false or zero is omitted.
"""

import asyncio
import contextlib
import errno
import json
import ssl
from collections.abc import AsyncIterator, Sequence
from typing import Any

import aiohttp

from elasticd.agent import net
from elasticd.agent.rendezvous.backends.base import BackendError
from elasticd.agent.spec import Endpoint, EtcdSpec
from elasticd.agent.transport.codec import MAX_MESSAGE_BYTES

Json = dict[str, Any]

_TIMEOUT_S = 2.0
# Without this header, a member that has lost its quorum keeps a call or a watch waiting.
_NEEDS_LEADER = {"Grpc-Metadata-hasleader": "true"}
# Fragments of etcd's error messages. Its status codes do not tell these cases from others.
_STALE_TOKEN = ("invalid auth token", "revision of auth store is old", "user name is empty")
_DENIED = ("authentication failed", "permission denied", "user name is empty", "CommonName")
_REQUEST_ERRORS = (aiohttp.ClientError, OSError, ValueError, KeyError, asyncio.TimeoutError)


class _EtcdRejection(ValueError):
    """etcd answered with an error. The text is etcd's own message."""


def tls_context(spec: EtcdSpec) -> ssl.SSLContext:
    context = ssl.create_default_context(cafile=spec.ca_cert)
    if spec.ssl_cert:
        context.load_cert_chain(spec.ssl_cert, spec.ssl_cert_key, password="")
    return context


class EtcdClient:
    def __init__(self, endpoints: Sequence[Endpoint], spec: EtcdSpec) -> None:
        self._addresses = [net.join_address(*endpoint) for endpoint in endpoints]
        self.name = f"etcd at {', '.join(self._addresses)}"
        self._spec = spec
        self._current_member = 0
        self._token: str | None = None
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
        problems = [f"{address} ({_describe_error(error)})" for address, error in errors.items()]
        raise BackendError(
            f"cannot use etcd at {', '.join(problems)}",
            is_permanent=all(map(_is_permanent, errors.values())),
            is_refused=all(map(_is_refused, errors.values())),
        )

    async def watch(self, request: Json, timeout_s: float) -> bool:
        """Waits for the first event or the timeout. Returns False if the watch failed instead."""
        try:
            body = {"create_request": request}
            async with self._post(self._current_member, "watch", body, timeout_s) as response:
                async for line in response.content:
                    result = json.loads(line)["result"]
                    if result.get("events") or result.get("canceled"):
                        return not result.get("canceled")
        except asyncio.TimeoutError:
            return True
        except (*_REQUEST_ERRORS, aiohttp.http.HttpProcessingError):
            return False  # aiohttp raises HttpProcessingError for a very long event
        return False

    async def close(self) -> None:
        await self._session.close()

    async def _call_with_token(self, member: int, path: str, request: Json) -> Json:
        if self._token or not self._spec.user:
            try:
                return await self._request(member, path, request)
            except _EtcdRejection as error:
                if not (self._spec.user and any(words in str(error) for words in _STALE_TOKEN)):
                    raise
        self._token = None
        login = {"name": self._spec.user, "password": self._spec.password}
        try:
            self._token = (await self._request(member, "auth/authenticate", login))["token"]
        except _EtcdRejection as error:
            if "authentication is not enabled" not in str(error):
                raise
        return await self._request(member, path, request)

    async def _request(self, member: int, path: str, request: Json) -> Json:
        async with self._post(member, path, request, _TIMEOUT_S) as response:
            body = bytearray()
            async for block in response.content.iter_any():
                body += block
                if len(body) > 4 * MAX_MESSAGE_BYTES:
                    raise ValueError("the response is too large")
            if response.status != 200:
                raise _EtcdRejection(_error_message(body))
            answer = json.loads(body)
            if not isinstance(answer, dict) or "error" in answer:
                raise _EtcdRejection(_error_message(body))
            return answer

    @contextlib.asynccontextmanager
    async def _post(
        self, member: int, path: str, request: Json, timeout_s: float
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        url = f"{'https' if self._spec.tls else 'http'}://{self._addresses[member]}/v3/{path}"
        headers = {"Authorization": self._token} if self._token else {}
        timeout = aiohttp.ClientTimeout(total=timeout_s, ceil_threshold=60)
        async with self._session.post(
            url, json=request, headers=headers, timeout=timeout, allow_redirects=False
        ) as response:
            yield response


def _error_message(body: bytearray) -> str:
    with contextlib.suppress(ValueError, KeyError, TypeError):
        return str(json.loads(body)["message"])[:200]
    return body[:200].decode(errors="replace").strip()


def _describe_error(error: BaseException) -> str:
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        return "its certificate is not trusted: see ca_cert in --rdzv-conf"
    if isinstance(error, aiohttp.ClientSSLError | ssl.SSLError) or "SSL" in str(error):
        return "TLS failed: see protocol, ssl_cert and ssl_cert_key in --rdzv-conf"
    if isinstance(error, aiohttp.ClientConnectorError):
        return net.describe_error(error.os_error)
    if isinstance(error, _EtcdRejection) and _is_permanent(error):
        return f"{error}: see user and password_file in --rdzv-conf"
    return net.describe_error(error)


def _is_permanent(error: BaseException) -> bool:
    if isinstance(error, _EtcdRejection):
        return any(words in str(error) for words in _DENIED)
    return isinstance(error, aiohttp.ClientConnectorCertificateError)


def _is_refused(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno == errno.ECONNREFUSED
