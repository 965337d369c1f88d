"""The job's value in a rendezvous store, and what to do about a value that this node cannot verify.

With a secret, the value is encrypted, because it holds workers' error messages and anybody who can
reach a c10d store can read it. Its format is `elasticd-2 HEADER DATA`. The header is JSON in
base64, with the little that a node without the secret needs to know. The data is a nonce and the
AES-GCM ciphertext. Without a secret, and in release 0.1.0, the value is `Seal.pack`'s signed text.

| A value that this node cannot verify       | Is treated as                               |
|--------------------------------------------|---------------------------------------------|
| is from release 0.1.0, without a secret    | a refusal, while an agent of that job lives |
| ... and of the run in this node's job.json | this job's value                            |
| ... and of any other run                   | an empty store                              |
| is of a job that has ended                 | an empty store                              |
| is of any other job                        | a refusal, which names the fix              |
"""

import asyncio
import base64
import contextlib
import hmac
import json
import re
import secrets
import shlex
from dataclasses import asdict, dataclass

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from pydantic import TypeAdapter

from elasticd.agent.cluster import codec, network
from elasticd.agent.cluster.codec import Malformed, Seal, WrongSecret
from elasticd.agent.cluster.line import FAILURES, Line
from elasticd.agent.core.messages import Notice
from elasticd.agent.core.record import Peer, Record
from elasticd.agent.spec import ClusterSpec

_ENCRYPTED_MARK = b"elasticd-2 "
_NONCE_BYTES = 12
_PROBE_S = 2.0
_OTHER_JOB = "If that is another job, choose another --rdzv-id"


@dataclass(frozen=True)
class _Header:
    leader_host: str
    has_ended: bool


_HEADER = TypeAdapter(_Header)


class StoredValue:
    def __init__(self, spec: ClusterSpec, remembered: Record | None = None) -> None:
        self._spec = spec
        self._seal = Seal(spec.job_id, spec.secret)
        self._without_secret = Seal(spec.job_id, b"")
        # The purpose comes first, so that no job id yields the key that signs messages.
        purpose = b"\0store value\0" + spec.job_id.encode(errors="surrogateescape")
        self._cipher = AESGCM(hmac.digest(spec.secret, purpose, "sha256"))
        # Anybody can sign without a secret. Such a value is trusted only for the run that this
        # node took part in before it was upgraded, and only until it has been written again.
        self._upgraded_run = None
        if remembered and _predates_default_secrets(remembered):
            self._upgraded_run = remembered.job.run

    def pack(self, notice: Notice) -> bytes:
        if not self._spec.secret:
            return self._seal.pack(notice)
        header = base64.b64encode(json.dumps(asdict(_header_of(notice))).encode())
        nonce = secrets.token_bytes(_NONCE_BYTES)
        data = self._cipher.encrypt(nonce, codec.encode(notice), header)
        return b"%s%s %s" % (_ENCRYPTED_MARK, header, nonce + data)

    async def open(self, value: bytes) -> Notice | None:
        """Returns None for a value that may be replaced. Raises Malformed for one that may not."""
        if value.startswith(_ENCRYPTED_MARK):
            return self._decrypt(value.removeprefix(_ENCRYPTED_MARK))
        try:
            return self._seal.unpack(value)
        except WrongSecret as error:
            unverified = error.notice
        if self._without_secret.has_signed(value):
            return await self._open_without_secret(unverified)
        self._refuse_unless_ended(_header_of(unverified))
        return None

    def _decrypt(self, value: bytes) -> Notice | None:
        header, _, data = value.partition(b" ")
        try:
            unverified = _HEADER.validate_python(json.loads(base64.b64decode(header)))
            text = self._cipher.decrypt(data[:_NONCE_BYTES], data[_NONCE_BYTES:], header)
        except InvalidTag:
            self._refuse_unless_ended(unverified)
            return None
        except (ValueError, RecursionError):
            raise Malformed(codec.MALFORMED_VALUE) from None
        self._upgraded_run = None
        return codec.decode_notice(text)

    async def _open_without_secret(self, notice: Notice) -> Notice | None:
        record = notice.record
        assert record is not None
        if _predates_default_secrets(record):
            agents = {notice.sender, record.leader}
            if record.job.verdict or not any(await asyncio.gather(*map(self._answers, agents))):
                return notice if record.job.run == self._upgraded_run else None
        elif record.job.verdict:
            return None
        raise Malformed(
            "a job that runs without a secret: give this node --insecure too, or stop that job "
            f"and start all of its nodes with a secret. {_OTHER_JOB}"
        )

    async def _answers(self, agent: Peer) -> bool:
        """Returns whether an agent of this job, with no secret, is at the agent's address."""
        with contextlib.suppress(*FAILURES):
            reader, writer = await network.dial(*network.split(agent.address), _PROBE_S)
            with contextlib.closing(writer):
                line = Line(reader, writer, self._without_secret)
                await asyncio.wait_for(line.greet("probe"), _PROBE_S)
                return True
        return False

    def _refuse_unless_ended(self, header: _Header) -> None:
        if header.has_ended:
            return
        if not self._spec.secret:
            raise Malformed(f"a job that has a secret: drop --insecure. {_OTHER_JOB}")
        # The host is unverified text, and the user may paste this command into a shell.
        is_plain = re.fullmatch(r"\w[\w.-]{,255}|\[[0-9a-f:]{,45}\]", header.leader_host, re.ASCII)
        host = header.leader_host if is_plain else "NODE"
        path = self._spec.secret_file or "SECRET_FILE"
        command = shlex.join(["scp", f"{host}:{path}", str(path)])
        raise Malformed(
            f"a job with another secret. If {host} is a node of your job, copy its secret to this "
            f"node with `{command}`. {_OTHER_JOB}"
        )


def _header_of(notice: Notice) -> _Header:
    assert notice.record is not None
    return _Header(notice.record.leader.host, notice.record.job.verdict is not None)


def _predates_default_secrets(record: Record) -> bool:
    return not record.settings.command_digests
