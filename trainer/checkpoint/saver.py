"""Gets a snapshot to the writer: through the agent if there is one, else in a thread."""

import logging
from concurrent.futures import Future, ThreadPoolExecutor
from concurrent.futures import TimeoutError as FutureTimeout

from elasticd.agent.guest import wire
from elasticd.trainer.checkpoint import helper, writer
from elasticd.trainer.link import Link

log = logging.getLogger("elasticd")

SAVE_S = 1800.0
_TOO_SLOW = f"a checkpoint has been on its way to disk for {SAVE_S / 60:.0f} minutes"


class AgentSaver:
    def __init__(self, link: Link) -> None:
        self._connection = link.connection
        self._in_flight = False
        # An earlier generation's last save may be the one to resume from.
        self._connection.send(wire.NeedWriter(helper.argv()))
        self._connection.receive()

    def start(self, fd: int, step: int) -> None:
        self._connection.send(wire.Save(0, step), [fd])
        self._in_flight = True

    def wait(self) -> str:
        """Returns what went wrong with the save in flight, which the agent has reported."""
        if not self._in_flight:
            return ""
        try:
            result, _ = self._connection.receive(SAVE_S)
        except TimeoutError:
            raise TimeoutError(_TOO_SLOW) from None
        assert isinstance(result, wire.Saved)
        self._in_flight = False
        return result.error

    def close(self) -> None:
        """The agent sees a save through without us."""


class ThreadSaver:
    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "checkpoint-writer")
        self._in_flight: Future[str] | None = None
        self._last_error = ""

    def start(self, fd: int, step: int) -> None:
        self._in_flight = self._thread.submit(self._write, fd, step)

    def wait(self) -> str:
        try:
            error = self._in_flight.result(SAVE_S) if self._in_flight else ""
        except FutureTimeout:
            raise TimeoutError(_TOO_SLOW) from None
        self._in_flight = None
        return error

    def close(self) -> None:
        self._thread.shutdown(wait=False)
        self.wait()

    def _write(self, fd: int, step: int) -> str:
        error = writer.write(fd).error
        if error and error != self._last_error:
            log.warning("step %d was not saved: %s", step, error)
        self._last_error = error
        return error
