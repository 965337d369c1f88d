"""etcd's v3 API, through its JSON gateway: failover between members, TLS and passwords.

In that JSON, bytes are base64, 64-bit numbers are strings, and what is false or zero is left out.
"""

import asyncio
import contextlib
import json
import ssl
from collections.abc import AsyncIterator, Sequence
from typing import Any

import aiohttp

from elasticd.agent.cluster import network
from elasticd.agent.cluster.codec import MAX_BYTES
from elasticd.agent.cluster.store import StoreError
from elasticd.agent.spec import Endpoint, EtcdSpec

Json = dict[str, Any]

_TIMEOUT_S = 2.0
# Without it, a member that has lost its quorum keeps a call or a watch waiting.
_NEEDS_LEADER = {"Grpc-Metadata-hasleader": "true"}
_STALE_TOKEN = ("invalid auth token", "revision of auth store is old", "user name is empty")
_DENIED = ("authentication failed", "permission denied", "user name is empty", "CommonName")
_FAILURES = (aiohttp.ClientError, OSError, ValueError, KeyError, asyncio.TimeoutError)


class _Rejected(ValueError):
    """etcd's own words."""


def tls_context(spec: EtcdSpec) -> ssl.SSLContext:
    context = ssl.create_default_context(cafile=spec.ca_cert)
    if spec.ssl_cert:
        context.load_cert_chain(spec.ssl_cert, spec.ssl_cert_key, password="")
    return context


class Gateway:
    def __init__(self, endpoints: Sequence[Endpoint], spec: EtcdSpec) -> None:
        self._addresses = [network.join(*endpoint) for endpoint in endpoints]
        self.name = f"etcd at {', '.join(self._addresses)}"
        self._spec = spec
        self._current = 0
        self._token: str | None = None
        connector = aiohttp.TCPConnector(ssl=tls_context(spec) if spec.tls else True)
        self._session = aiohttp.ClientSession(connector=connector, headers=_NEEDS_LEADER)

    async def call(self, path: str, request: Json) -> Json:
        """Tries each member once, beginning with the one that last answered."""
        problems, final = [], True
        first = self._current
        for turn in range(len(self._addresses)):
            member = (first + turn) % len(self._addresses)
            try:
                answer = await self._call_with_token(member, path, request)
            except _FAILURES as error:
                problems.append(f"{self._addresses[member]} ({_explain(error)})")
                final = final and _is_final(error)
            else:
                self._current = member
                return answer
        raise StoreError(f"cannot use etcd at {', '.join(problems)}", final)

    async def watch(self, request: Json, timeout_s: float) -> bool:
        """Waits for the first event. Returns False if the watch broke or was cancelled instead."""
        try:
            body = {"create_request": request}
            async with self._post(self._current, "watch", body, timeout_s) as response:
                async for line in response.content:
                    result = json.loads(line)["result"]
                    if result.get("events") or result.get("canceled"):
                        return not result.get("canceled")
        except asyncio.TimeoutError:
            return True
        except (*_FAILURES, aiohttp.http.HttpProcessingError):  # that one: a very long event
            return False
        return False

    async def close(self) -> None:
        await self._session.close()

    async def _call_with_token(self, member: int, path: str, request: Json) -> Json:
        if self._token or not self._spec.user:
            try:
                return await self._ask(member, path, request)
            except _Rejected as error:
                if not (self._spec.user and any(words in str(error) for words in _STALE_TOKEN)):
                    raise
        self._token = None
        login = {"name": self._spec.user, "password": self._spec.password}
        try:
            self._token = (await self._ask(member, "auth/authenticate", login))["token"]
        except _Rejected as error:
            if "authentication is not enabled" not in str(error):
                raise
        return await self._ask(member, path, request)

    async def _ask(self, member: int, path: str, request: Json) -> Json:
        async with self._post(member, path, request, _TIMEOUT_S) as response:
            body = bytearray()
            async for block in response.content.iter_any():
                body += block
                if len(body) > 4 * MAX_BYTES:
                    raise ValueError("an oversized answer")
            if response.status != 200:
                raise _Rejected(_message_in(body))
            answer = json.loads(body)
            if not isinstance(answer, dict) or "error" in answer:
                raise _Rejected(_message_in(body))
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


def _message_in(body: bytearray) -> str:
    with contextlib.suppress(ValueError, KeyError, TypeError):
        return str(json.loads(body)["message"])[:200]
    return body[:200].decode(errors="replace").strip()


def _explain(error: BaseException) -> str:
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        return "its certificate is not trusted: see ca_cert in --rdzv-conf"
    if isinstance(error, aiohttp.ClientSSLError | ssl.SSLError) or "SSL" in str(error):
        return "TLS failed: see protocol, ssl_cert and ssl_cert_key in --rdzv-conf"
    if isinstance(error, aiohttp.ClientConnectorError):
        return network.cause(error.os_error)
    if isinstance(error, _Rejected) and _is_final(error):
        return f"{error}: see user and password_file in --rdzv-conf"
    return network.cause(error)


def _is_final(error: BaseException) -> bool:
    if isinstance(error, _Rejected):
        return any(words in str(error) for words in _DENIED)
    return isinstance(error, aiohttp.ClientConnectorCertificateError)
