"""Opens a store's value, and decides what to do about one that this node's secret did not sign.

| The value                                  | Is treated as                               |
|--------------------------------------------|---------------------------------------------|
| is from release 0.1.0, without a secret    | a refusal, while an agent of that job lives |
| ... and of the run in this node's job.json | this job's value                            |
| ... and of any other run                   | an empty store                              |
| is of a job that has ended                 | an empty store                              |
| is of any other job                        | a refusal, which names the fix              |
"""

import asyncio
import contextlib
import re
import shlex

from elasticd.agent.cluster import network
from elasticd.agent.cluster.codec import Malformed, Seal, WrongSecret
from elasticd.agent.cluster.line import FAILURES, Line
from elasticd.agent.core.messages import Notice
from elasticd.agent.core.record import Peer, Record
from elasticd.agent.spec import ClusterSpec

_PROBE_S = 2.0
_OTHER_JOB = "If that is another job, choose another --rdzv-id"


class ValueReader:
    def __init__(self, spec: ClusterSpec, remembered: Record | None = None) -> None:
        self._spec = spec
        self._seal = Seal(spec.job_id, spec.secret)
        self._without_secret = Seal(spec.job_id, b"")
        # Anybody can sign without a secret. Such a value is trusted only for the run that this
        # node took part in before it was upgraded, and only until it has been signed again.
        self._upgraded_run = None
        if remembered and _predates_default_secrets(remembered):
            self._upgraded_run = remembered.job.run

    async def open(self, value: bytes) -> Notice | None:
        """Returns None for a value that may be replaced. Raises Malformed for one that may not."""
        try:
            notice = self._seal.unpack(value)
        except WrongSecret as error:
            return await self._open_unverified(value, error.notice)
        self._upgraded_run = None
        return notice

    async def _open_unverified(self, value: bytes, notice: Notice) -> Notice | None:
        record = notice.record
        assert record is not None
        has_no_secret = self._without_secret.has_signed(value)
        if has_no_secret and _predates_default_secrets(record):
            agents = {notice.sender, record.leader}
            if record.job.verdict or not any(await asyncio.gather(*map(self._answers, agents))):
                return notice if record.job.run == self._upgraded_run else None
        elif record.job.verdict:
            return None
        if has_no_secret:
            raise Malformed(
                "a job that runs without a secret: give this node --insecure too, or stop that "
                f"job and start all of its nodes with a secret. {_OTHER_JOB}"
            )
        if not self._spec.secret:
            raise Malformed(f"a job that has a secret: drop --insecure. {_OTHER_JOB}")
        raise Malformed(self._how_to_copy_the_secret(record.leader))

    async def _answers(self, agent: Peer) -> bool:
        """Returns whether an agent of this job, with no secret, is at the agent's address."""
        with contextlib.suppress(*FAILURES):
            reader, writer = await network.dial(*network.split(agent.address), _PROBE_S)
            with contextlib.closing(writer):
                line = Line(reader, writer, self._without_secret)
                await asyncio.wait_for(line.greet("probe"), _PROBE_S)
                return True
        return False

    def _how_to_copy_the_secret(self, leader: Peer) -> str:
        # The address is unverified text, and the user may paste this command into a shell.
        is_plain = re.fullmatch(r"\w[\w.-]*|\[[0-9a-fA-F:]+\]", leader.host, re.ASCII)
        host = leader.host if is_plain else "NODE"
        path = self._spec.secret_file or "SECRET_FILE"
        command = shlex.join(["scp", f"{host}:{path}", str(path)])
        return (
            f"a job with another secret. If {host} is a node of your job, copy its secret to this "
            f"node with `{command}`. {_OTHER_JOB}"
        )


def _predates_default_secrets(record: Record) -> bool:
    return not record.settings.command_digests
