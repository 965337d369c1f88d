"""A small client for the Kubernetes API, which calls it as the pod's service account.

After a failure, the same kind of request is held back for a time that doubles with each further
failure. Callers can therefore retry in a loop without burdening the server or its audit log.
"""

import asyncio
import contextlib
import errno
import json
import ssl
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any
from urllib.parse import quote

import aiohttp

from elasticd.agent import net
from elasticd.agent.aio import read_limited
from elasticd.agent.kubernetes.service_account import (
    ServiceAccountError,
    load_tls_context,
    read_token,
)
from elasticd.agent.spec import KubernetesSpec

Json = dict[str, Any]

_TIMEOUT_S = 4.0
_MAX_RESPONSE_BYTES = 4 << 20  # the server stores objects of up to 1.5 MiB
_MAX_MESSAGE_CHARS = 400
_MIN_BACKOFF_S = 0.25
_MAX_BACKOFF_S = 1.0
_MAX_DENIED_BACKOFF_S = 8.0
_MAX_RETRY_AFTER_S = 30
# A server denies requests while it starts, and a new role binding takes a moment to apply.
DENIAL_GRACE_S = 15.0
_METHODS = {"create": "POST", "patch": "PATCH"}
# These statuses describe an object, and say that the server works.
_OBJECT_STATUSES = (HTTPStatus.NOT_FOUND, HTTPStatus.CONFLICT)
_REQUEST_ERRORS = (
    aiohttp.ClientError,
    aiohttp.http.HttpProcessingError,
    asyncio.TimeoutError,
    OSError,
    ValueError,
    ServiceAccountError,
)


@dataclass(frozen=True)
class ApiResource:
    plural: str  # as in an RBAC rule
    group: str = ""
    is_namespaced: bool = True


CONFIG_MAPS = ApiResource("configmaps")
EVENTS = ApiResource("events")
LEASES = ApiResource("leases", "coordination.k8s.io")
NODES = ApiResource("nodes", is_namespaced=False)
PODS = ApiResource("pods")
_ACCESS_REVIEWS = ApiResource("selfsubjectaccessreviews", "authorization.k8s.io", False)


@dataclass(eq=False)
class ApiError(Exception):
    """A request failed. A write may still have taken effect."""

    reason: str
    status: int | None = None  # None if the server did not answer
    is_refused: bool = False  # nothing listens at the server's address
    is_denied: bool = False  # the token, the account's rights or the certificate are at fault
    is_permanent: bool = False  # the request has been denied for DENIAL_GRACE_S
    retry_after_s: float = 0.0

    @property
    def is_transient(self) -> bool:
        """Whether the server is down or busy, and has not objected to the request itself."""
        status = self.status or HTTPStatus.SERVICE_UNAVAILABLE
        return not self.is_denied and (status == HTTPStatus.TOO_MANY_REQUESTS or status >= 500)

    def __str__(self) -> str:
        return self.reason


@dataclass(frozen=True)
class _ApiRequest:
    verb: str  # as in an RBAC rule
    resource: ApiResource
    name: str = ""


@dataclass(frozen=True)
class _Backoff:
    error: ApiError
    since: float
    delay_s: float
    retry_at: float


class KubernetesClient:
    def __init__(self, spec: KubernetesSpec) -> None:
        self.name = f"the Kubernetes API server at {net.join_address(*spec.server)}"
        self._spec = spec
        self._tls: ssl.SSLContext | None = None
        # The buffer's size limits the length of a watch event, which holds a whole object.
        self._session = aiohttp.ClientSession(read_bufsize=_MAX_RESPONSE_BYTES // 2)
        self._backoffs: dict[tuple[str, ApiResource], _Backoff] = {}

    async def __aenter__(self) -> "KubernetesClient":
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def get(self, resource: ApiResource, name: str) -> Json | None:
        """Returns the object, or None if it does not exist."""
        return await self._call(_ApiRequest("get", resource, name), none_if=(HTTPStatus.NOT_FOUND,))

    async def list_by_name(self, resource: ApiResource, name: str) -> Json:
        """Returns a list of at most one object. A watch can start from the list's version.

        The version of the object itself is too old for that if the object has not changed lately.
        """
        return await self._call(_ApiRequest("list", resource, name)) or {}

    async def create(self, resource: ApiResource, body: Json) -> Json | None:
        """Returns the new object, or None if one of that name exists."""
        return await self._call(_ApiRequest("create", resource), body, (HTTPStatus.CONFLICT,))

    async def patch(self, resource: ApiResource, name: str, body: Json) -> Json | None:
        """Applies a JSON merge patch, which leaves other tools' fields alone.

        Returns None if the object does not exist, or has another version than the patch names.
        """
        return await self._call(_ApiRequest("patch", resource, name), body, _OBJECT_STATUSES)

    async def is_allowed(self, verb: str, resource: ApiResource, name: str = "") -> bool:
        """Asks whether the account may make a request. Every account may ask this."""
        attributes = {"verb": verb, "group": resource.group, "resource": resource.plural}
        attributes["name"] = name
        attributes["namespace"] = self._spec.namespace if resource.is_namespaced else ""
        review = await self.create(_ACCESS_REVIEWS, {"spec": {"resourceAttributes": attributes}})
        return bool(review and review.get("status", {}).get("allowed"))

    async def watch(
        self,
        resource: ApiResource,
        name: str,
        after_version: str,
        timeout_s: float,
        is_news: Callable[[Json], bool],
    ) -> None:
        """Waits until the time is up, or the object has an event for which `is_news` is true."""
        request = _ApiRequest("watch", resource, name)
        # With its own timeout, the server ends a watch whose client has vanished.
        params = {"resourceVersion": after_version, "timeoutSeconds": str(int(timeout_s) + 2)}
        async with self._open(request, None, {**params, "watch": "1"}, timeout_s) as response:
            with contextlib.suppress(asyncio.TimeoutError):
                async for line in response.content:
                    event = _parse_object(line)
                    if event.get("type") == "ERROR":  # such as 410, for a version that is too old
                        status = event.get("object") or {}
                        raise self._rejection(request, status.get("code"), status)
                    if is_news(event):
                        return
                raise ValueError("it has ended the watch")

    def describe_rule(self, verb: str, resource: ApiResource, name: str = "") -> str:
        """Returns advice that names the RBAC rule for a request."""
        role = f"Role in {self._spec.namespace}" if resource.is_namespaced else "ClusterRole"
        names = f", resourceNames: [{name}]" if name else ""
        return (
            f'bind the pod\'s service account to a {role} with {{apiGroups: ["{resource.group}"], '
            f"resources: [{resource.plural}]{names}, verbs: [{verb}]}}"
        )

    async def close(self) -> None:
        await self._session.close()

    async def _call(
        self, request: _ApiRequest, body: Json | None = None, none_if: tuple[int, ...] = ()
    ) -> Json | None:
        params = {} if body is None else {"fieldManager": "elasticd"}
        try:
            async with self._open(request, body, params, _TIMEOUT_S) as response:
                return _parse_object(await _read_body(response))
        except ApiError as error:
            if error.status in none_if:
                return None
            raise

    @contextlib.asynccontextmanager
    async def _open(
        self, request: _ApiRequest, body: Json | None, params: dict[str, str], timeout_s: float
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """Yields a successful response. Every failure, also while it is read, is an ApiError."""
        await self._wait_for_backoff(request)
        try:
            async with await self._send(request, body, params, timeout_s) as response:
                if not 200 <= response.status < 300:
                    raise await self._read_rejection(request, response)
                yield response
        except ApiError as error:
            self._record_outcome(request, None if error.status in _OBJECT_STATUSES else error)
            raise
        except _REQUEST_ERRORS as cause:
            failure = self._connection_failure(cause)
            self._record_outcome(request, failure)
            raise failure from None
        self._record_outcome(request, None)

    async def _send(
        self, request: _ApiRequest, body: Json | None, params: dict[str, str], timeout_s: float
    ) -> aiohttp.ClientResponse:
        spec, resource = self._spec, request.resource
        path = f"apis/{resource.group}/v1" if resource.group else "api/v1"
        if resource.is_namespaced:
            path += f"/namespaces/{quote(spec.namespace, safe='')}"
        path += f"/{resource.plural}"
        if request.verb in ("list", "watch"):
            # With this selector, a rule that has `resourceNames` allows the request.
            params = {**params, "fieldSelector": f"metadata.name={request.name}"}
        elif request.name:
            path += f"/{quote(request.name, safe='')}"
        headers = {
            "Authorization": f"Bearer {read_token(spec.account_dir)}",
            "User-Agent": "elasticd",
        }
        if request.verb == "patch":
            headers["Content-Type"] = "application/merge-patch+json"
        self._tls = self._tls or load_tls_context(spec.account_dir)
        return await self._session.request(
            _METHODS.get(request.verb, "GET"),
            f"https://{net.join_address(*spec.server)}/{path}",
            params=params,
            json=body,
            headers=headers,
            ssl=self._tls,
            timeout=aiohttp.ClientTimeout(total=timeout_s, ceil_threshold=60),
            allow_redirects=False,
        )

    async def _wait_for_backoff(self, request: _ApiRequest) -> None:
        """Waits out a short backoff. During a long one, raises the last error again."""
        if backoff := self._backoffs.get((request.verb, request.resource)):
            wait_s = backoff.retry_at - time.monotonic()
            await asyncio.sleep(min(wait_s, _MAX_BACKOFF_S))
            if wait_s > _MAX_BACKOFF_S:
                raise backoff.error.with_traceback(None)

    def _record_outcome(self, request: _ApiRequest, error: ApiError | None) -> None:
        key, now = (request.verb, request.resource), time.monotonic()
        last = self._backoffs.pop(key, None)
        if error is None:
            return
        since, delay_s = now, _MIN_BACKOFF_S
        if last and last.error.is_denied == error.is_denied:
            limit_s = _MAX_DENIED_BACKOFF_S if error.is_denied else _MAX_BACKOFF_S
            since, delay_s = last.since, min(2 * last.delay_s, limit_s)
        error.is_permanent = error.is_denied and now - since >= DENIAL_GRACE_S
        retry_at = now + max(delay_s, error.retry_after_s)
        self._backoffs[key] = _Backoff(error, since, delay_s, retry_at)

    async def _read_rejection(
        self, request: _ApiRequest, response: aiohttp.ClientResponse
    ) -> ApiError:
        body = await _read_body(response)
        try:
            status = _parse_object(body)
        except ValueError:  # a proxy, or the server's own rate limit, answers in plain text
            status = {"message": body.decode(errors="replace")}
        error = self._rejection(request, response.status, status)
        retry_after = response.headers.get("Retry-After", "")
        if retry_after.isdecimal():
            error.retry_after_s = min(int(retry_after), _MAX_RETRY_AFTER_S)
        return error

    def _rejection(self, request: _ApiRequest, code: int | None, status: Json) -> ApiError:
        message = " ".join(str(status.get("message", "")).split())[:_MAX_MESSAGE_CHARS]
        what = f"{request.verb} {request.resource.plural} {request.name}".strip()
        reason = f"{self.name} answered {code} to `{what}` ({message})"
        if code == HTTPStatus.UNAUTHORIZED:
            reason += ": check that the pod's service account still exists"
        # A quota or an admission policy gives this status too, with another message.
        elif code == HTTPStatus.FORBIDDEN and f"cannot {request.verb} resource" in message:
            reason += f": {self.describe_rule(request.verb, request.resource, request.name)}"
        is_denied = code in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN)
        return ApiError(reason, code, is_denied=is_denied)

    def _connection_failure(self, cause: BaseException) -> ApiError:
        if isinstance(cause, aiohttp.ClientConnectorCertificateError):
            self._tls = None  # the cluster may have a new CA, which the kubelet puts in the file
            text = f"{self._spec.account_dir / 'ca.crt'} does not verify its certificate"
            return ApiError(f"cannot use {self.name} ({text})", is_denied=True)
        if isinstance(cause, aiohttp.ClientConnectorError):
            cause = cause.os_error
        text = "TLS failed" if isinstance(cause, ssl.SSLError) else net.describe_error(cause)
        reason = f"cannot use {self.name} ({text[:_MAX_MESSAGE_CHARS]})"
        if isinstance(cause, asyncio.TimeoutError):
            reason += ": if it is up, check that the pod's network policies allow it"
        return ApiError(reason, is_refused=getattr(cause, "errno", 0) == errno.ECONNREFUSED)


async def _read_body(response: aiohttp.ClientResponse) -> bytes:
    return await read_limited(response.content.iter_any(), _MAX_RESPONSE_BYTES)


def _parse_object(text: bytes) -> Json:
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(parsed := json.loads(text), dict):
            return parsed
    raise ValueError("the response is not a Kubernetes object")
