import asyncio
import gc

from elasticd.agent import net
from elasticd.agent.rendezvous.c10d_backend import C10dBackend


def test_a_refusal_that_comes_just_as_the_agent_ends_prints_no_traceback(monkeypatch, caplog):
    async def dial(*_):
        dialling.set()
        try:
            await asyncio.Event().wait()
        finally:
            raise ConnectionRefusedError

    async def main():
        store = C10dBackend(("localhost", 1), "job")
        reading = asyncio.create_task(store.get_state())
        await dialling.wait()
        reading.cancel()
        await store.close()

    dialling = asyncio.Event()
    monkeypatch.setattr(net, "connect", dial)
    asyncio.run(main())
    gc.collect()
    assert caplog.text == ""
