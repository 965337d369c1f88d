import asyncio
import os

import pytest

from elasticd.agent.core.model.snapshots import SnapshotKey
from elasticd.agent.snapshots import checksums
from elasticd.agent.snapshots.buffer_pool import Buffer, BufferPool, SnapshotShard


@pytest.mark.parametrize("is_readable", [True, False])
def test_verify_reports_on_the_shard_that_was_in_the_buffer_when_it_began(tmp_path, is_readable):
    async def check():
        pool = BufferPool(None, tmp_path, lambda: None)
        await pool.allocate(buffer := Buffer(None, 4096))
        checksums.append_checksums(buffer.fd, 100, [])
        buffer.set_shard(SnapshotShard(SnapshotKey(1, 1, 1, False, "run", 1), 0, 100, False))
        if is_readable:  # the shard is released during the verification
            asyncio.get_running_loop().call_soon(buffer.set_shard, None)
        else:
            os.close(buffer.fd)
            buffer.fd = -1
        return await pool.verify(buffer)

    assert asyncio.run(check()) == is_readable
