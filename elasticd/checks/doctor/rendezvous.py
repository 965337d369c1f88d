"""Checks the secret and the rendezvous backend."""

import asyncio
import contextlib
import hashlib
import os
from collections.abc import Iterator

from elasticd.agent.rendezvous.backends.base import BackendError, RendezvousBackend
from elasticd.agent.rendezvous.backends.etcd import EtcdBackend
from elasticd.agent.rendezvous.backends.etcd_client import AUTO_COMPACTION_FLAG, FULL_DATABASE_FIX
from elasticd.agent.rendezvous.backends.factory import create_backends
from elasticd.agent.rendezvous.backends.kubernetes import KubernetesBackend
from elasticd.agent.rendezvous.value_codec import BackendValueCodec
from elasticd.agent.transport.codec import MalformedError
from elasticd.checks.doctor.base import CheckContext, CheckResult
from elasticd.config import secret_file
from elasticd.errors import UsageError


def check_secret(context: CheckContext) -> Iterator[CheckResult]:
    spec, names = context.spec.rendezvous, context.names
    if spec.insecure:
        text = (
            "there is no secret: anybody who can reach a node can join the job and read its state"
        )
        yield CheckResult.warning(text, f"remove {names['insecure']}")
        return
    try:
        if not spec.is_standalone:
            spec = secret_file.with_secret(spec, names)
            yield CheckResult.ok(f"{spec.secret_file} {_describe_fingerprint(spec.secret)}")
        elif os.path.exists(path := secret_file.user_secret_path()):
            # Without flags, doctor assumes one node. The user may still want to compare secrets.
            fingerprint = _describe_fingerprint(secret_file.read(names["secret_file"], path))
            yield CheckResult.ok(f"a job of one node needs none; {path} {fingerprint}")
        else:
            yield CheckResult.ok("a job of one node needs none")
    except UsageError as error:
        report = CheckResult.warning if spec.is_standalone else CheckResult.error
        yield report(str(error), "give every node the same private file")


def _describe_fingerprint(secret: bytes) -> str:
    digest = hashlib.sha256(b"fingerprint " + secret).hexdigest()[:8]
    return f"has the fingerprint {digest}, which must be the same on every node"


def check_backends(context: CheckContext) -> list[CheckResult]:
    spec = context.spec.rendezvous

    async def check(backend: RendezvousBackend) -> CheckResult:
        try:
            problem = await _find_access_problem(context, backend)
            if problem is None and isinstance(backend, EtcdBackend):
                problem = await _find_space_problem(backend)
        finally:
            await backend.close()
        return problem or CheckResult.ok(f"{backend.name} answers")

    async def check_all() -> list[CheckResult]:
        return await asyncio.gather(*map(check, create_backends(spec)))

    if spec.is_standalone:
        return [CheckResult.ok("a job of one node needs none")]
    return asyncio.run(check_all())


async def _find_access_problem(
    context: CheckContext, backend: RendezvousBackend
) -> CheckResult | None:
    spec = context.spec.rendezvous
    try:
        value = (await backend.get_state()).value
        if value is not None:
            with contextlib.suppress(UsageError):  # the "secret" check reports this error
                await BackendValueCodec(secret_file.with_secret(spec)).decode(value)
        if isinstance(backend, KubernetesBackend) and (
            fixes := await backend.find_missing_rights()
        ):
            text = f"this pod lacks rights to {backend.name} or its Lease"
            return CheckResult.error(text, "; ".join(fixes))
    except MalformedError as error:
        fix = f"use the job's secret, or another {context.names['rdzv_id']}"
        return CheckResult.error(f"{backend.name} holds {error}", fix)
    except BackendError as error:
        if spec.has_embedded_backend and error.is_refused:
            return CheckResult.warning(
                str(error), "this is normal until the node that hosts it has started"
            )
        suspect = "pod's service account" if spec.kubernetes else "endpoint, its server's settings"
        return CheckResult.error(str(error), f"check the {suspect} and the firewall")
    return None


async def _find_space_problem(backend: EtcdBackend) -> CheckResult | None:
    maintenance = backend.maintenance
    if await maintenance.is_full():
        return CheckResult.error("etcd's database is full, and refuses writes", FULL_DATABASE_FIX)
    usage = await maintenance.read_usage()
    if usage and usage.is_nearly_full:
        return CheckResult.warning(f"etcd's database uses {usage}", FULL_DATABASE_FIX)
    if (usage and await maintenance.may_compact()) or await maintenance.has_been_compacted():
        return None
    return CheckResult.warning(
        "etcd has never been compacted, so its database will fill up. elasticd leaves that to the "
        "operator, because others may use this etcd too",
        f"start etcd with {AUTO_COMPACTION_FLAG}, unless it has that flag and is still new",
    )
