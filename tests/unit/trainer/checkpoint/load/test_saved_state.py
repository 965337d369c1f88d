import torch
from hypothesis import given
from hypothesis import strategies as st

from elasticd.trainer.checkpoint import snapshot_format
from elasticd.trainer.checkpoint.load import saved_state


@given(st.integers(0, 20), st.integers(1, 8), st.integers(1, 8))
def test_shards_of_any_world_size_tile_those_of_any_other(rows, saved_ranks, new_ranks):
    def shards(ranks):
        size = -(-rows // ranks)
        return [(min(r * size, rows), full[r * size : (r + 1) * size]) for r in range(ranks)]

    full = torch.arange(rows * 2).view(rows, 2)
    for start, wanted in shards(new_ranks):
        result = torch.zeros_like(wanted)
        for offset, shard in shards(saved_ranks):
            chunk = snapshot_format.TensorChunk(
                ("w",), "int64", [rows, 2], [offset, 0], [*shard.shape], is_per_rank=False
            )
            if boxes := saved_state.intersect_chunk(chunk, [start, 0], [*wanted.shape]):
                result[boxes[1]] += shard[boxes[0]]
        assert torch.equal(result, wanted)
