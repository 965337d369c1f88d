"""The API client against a stand-in, for answers that a real API server gives only under load."""

import asyncio
import contextlib
import ssl
import time

import pytest
from aiohttp import web

from elasticd.agent.kubernetes.client import PODS, ApiError, KubernetesClient
from elasticd.agent.kubernetes.service_account import find_service_account
from tests.harness import need_program, run


@pytest.fixture(scope="module")
def account_dir(tmp_path_factory):
    directory = tmp_path_factory.mktemp("account")
    key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1", "-nodes"]
    files = ["-keyout", directory / "key", "-out", directory / "ca.crt"]
    names = ["-subj", "/CN=server", "-addext", "subjectAltName=IP:::1"]
    run(need_program("openssl"), "req", "-x509", *key, *files, *names).check_returncode()
    (directory / "token").write_text("token\n")
    (directory / "namespace").write_text("default")
    return directory


@contextlib.asynccontextmanager
async def serve(account_dir, *responses):
    """Yields a client of a server at an IPv6 address, and the times of the server's requests."""
    times = []

    async def handle(request):
        times.append(time.monotonic())
        return responses[len(times) - 1]

    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(account_dir / "ca.crt", account_dir / "key")
    runner = web.ServerRunner(web.Server(handle))
    await runner.setup()
    await web.TCPSite(runner, "::1", 0, ssl_context=tls).start()
    env = {
        "KUBERNETES_SERVICE_HOST": "::1",
        "KUBERNETES_SERVICE_PORT": str(runner.addresses[0][1]),
        "ELASTICD_SERVICE_ACCOUNT_DIR": str(account_dir),
    }
    try:
        async with KubernetesClient(find_service_account(env)) as client:
            yield client, times
    finally:
        await runner.cleanup()


def test_a_request_waits_as_long_as_a_busy_server_asks(account_dir):
    async def scenario():
        busy = web.Response(status=429, text="Too many requests", headers={"Retry-After": "1"})
        async with serve(account_dir, busy, web.json_response({"kind": "Pod"})) as (client, times):
            with pytest.raises(ApiError, match=r"\[::1\]:\d+ answered 429 .*Too many") as info:
                await client.get(PODS, "pod")
            assert info.value.is_transient and not info.value.is_permanent
            assert await client.get(PODS, "pod") == {"kind": "Pod"}
            assert times[1] - times[0] >= 1

    asyncio.run(scenario())


@pytest.mark.parametrize(
    ("response", "words"),
    [
        ({"text": "<html>"}, "not a Kubernetes object"),
        ({"body": bytes(5 << 20)}, "too large"),
        ({"status": 307, "headers": {"Location": "/elsewhere"}}, "answered 307"),
        ({"status": 502, "text": "x" * 100_000}, "answered 502"),
    ],
)
def test_a_proxys_answer_gives_a_short_error(account_dir, response, words):
    async def scenario():
        async with serve(account_dir, web.Response(**response)) as (client, times):
            with pytest.raises(ApiError, match=words) as info:
                await client.get(PODS, "pod")
            assert len(str(info.value)) < 600 and len(times) == 1

    asyncio.run(scenario())


def test_a_watch_from_too_old_a_version_fails(account_dir):
    async def scenario():
        expired = {"type": "ERROR", "object": {"code": 410, "message": "too old"}}
        async with serve(account_dir, web.json_response(expired)) as (client, _):
            with pytest.raises(ApiError, match="answered 410"):
                await client.watch(PODS, "pod", "1", 60, lambda event: True)

    asyncio.run(scenario())
