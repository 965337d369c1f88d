import asyncio
import gc

from elasticd.agent import net
from elasticd.agent.rendezvous.backends.c10d import C10dBackend


def test_a_refusal_that_comes_just_as_the_agent_ends_prints_no_traceback(monkeypatch, caplog):
    async def connect(*_):
        connecting.set()
        try:
            await asyncio.Event().wait()
        finally:
            raise ConnectionRefusedError

    async def main():
        backend = C10dBackend(("localhost", 1), "job")
        reading = asyncio.create_task(backend.get_state())
        await connecting.wait()
        reading.cancel()
        await backend.close()

    connecting = asyncio.Event()
    monkeypatch.setattr(net, "connect", connect)
    asyncio.run(main())
    gc.collect()
    assert caplog.text == ""
