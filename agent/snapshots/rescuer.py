"""Asks the leader to save the newest snapshot outside the job's checkpoint directory.

One node makes the staging folder, and the others must find it there. That shows that they share
the file system, without which their shards would never add up to a checkpoint.
"""

import asyncio
import contextlib
import logging
import secrets
import shutil
from pathlib import Path

from elasticd.agent import files
from elasticd.agent.aio import TaskSet, run_in_thread, unix_time
from elasticd.agent.core.events import MessageReceived
from elasticd.agent.core.messages import CommandRequest
from elasticd.agent.core.model.snapshots import RescueRequest
from elasticd.agent.rendezvous.client import RendezvousClient

log = logging.getLogger(__name__)

_STORAGE_TIMEOUT_S = 20.0
_RESCUE_TIMEOUT_S = 3600.0
_POLL_S, _RESEND_S = 0.05, 1.0


class Rescuer:
    def __init__(self, client: RendezvousClient, state_dir: Path) -> None:
        self._client = client
        self._state_dir = state_dir
        self._tasks = TaskSet()
        self._is_finishing = False
        self._has_tried_state_dir = False

    async def rescue_to(self, directory: Path, min_step: int) -> RescueRequest:
        """Returns once the rescue has begun. Raises OSError if the directory is of no use."""
        request = _make_request(directory, min_step, is_automatic=False)
        await run_in_thread(
            lambda: _make_staging_dir(request), _STORAGE_TIMEOUT_S, f"opening {directory}"
        )
        self._tasks.spawn(self._submit(request))
        return request

    def rescue_to_state_dir(self) -> None:
        """Only the leader's node does this, and only once."""
        record = self._client.node.cluster_state
        if record and record.leader == self._client.me and not self._has_tried_state_dir:
            self._has_tried_state_dir = True
            directory = self._state_dir.absolute() / "rescued" / record.job.run_id
            self._tasks.spawn(
                self._submit_automatic(_make_request(directory, 0, is_automatic=True))
            )

    async def finish(self) -> None:
        """Waits for the staging folders to be removed."""
        self._is_finishing = True
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=_STORAGE_TIMEOUT_S)

    async def _submit_automatic(self, request: RescueRequest) -> None:
        staging = Path(request.staging_dir)
        try:
            await run_in_thread(lambda: files.make_private_dir(staging), _STORAGE_TIMEOUT_S, "that")
        except OSError as error:  # the request then fails at once, and the leader goes on
            log.warning("cannot make %s: %s", request.directory, error)
        await self._submit(request)

    async def _submit(self, request: RescueRequest) -> None:
        """Repeats the order until the leader has recorded its outcome, since it may be lost."""
        me = self._client.me
        repeat_at = began = unix_time()
        while not self._is_finishing and unix_time() < began + _RESCUE_TIMEOUT_S:
            record = self._client.node.cluster_state
            if record and record.job.last_rescue == request.staging_dir:
                break
            if unix_time() >= repeat_at:
                repeat_at = unix_time() + _RESEND_S
                self._client.emit(
                    MessageReceived(CommandRequest(me, "rescue", me.name, rescue=request))
                )
            await asyncio.sleep(_POLL_S)
        with contextlib.suppress(OSError):
            await run_in_thread(
                lambda: shutil.rmtree(request.staging_dir), _STORAGE_TIMEOUT_S, "cleaning up"
            )


def _make_request(directory: Path, min_step: int, is_automatic: bool) -> RescueRequest:
    staging = directory / f".rescue-{secrets.token_hex(4)}"
    return RescueRequest(str(directory), str(staging), min_step, is_automatic)


def _make_staging_dir(request: RescueRequest) -> None:
    directory = Path(request.directory)
    if any(directory.glob("step-*")) or any(directory.glob(".staging-*")):
        raise FileExistsError("it has checkpoints already, or a job is using it")
    Path(request.staging_dir).mkdir(parents=True)
