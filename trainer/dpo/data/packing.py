"""Packs pairs into one row of tokens without padding, in which each prompt appears once.

    prompt | chosen | rejected | prompt | chosen | rejected | ...

Both completions continue from the prompt's last position, and neither attends to the other. The
last token of a completion is only a target, so it is left out of the input.
"""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.nn import functional
from torch.nn.attention.bias import causal_lower_right

from elasticd.trainer.dpo.data.dataset import PreferencePair, to_token_array

# Up to this length, one attention call with a mask is faster than two calls for each pair.
_MAX_MASKED_TOKENS = 384
_MIN_QUERY_BLOCK = 256
# A rank that has no pair left scores this one, because every rank must make every FSDP call.
DUMMY_PAIR = PreferencePair(*[to_token_array([0])] * 3)


class PackedBatch:
    """The inputs and targets of one forward pass, and the attention that keeps its pairs apart."""

    def __init__(self, pairs: Sequence[PreferencePair], streams: int, device: torch.device) -> None:
        completions = [side for pair in pairs for side in (pair.chosen, pair.rejected)]
        segments, positions, source_indices = [], [], []
        offset = 0
        for pair in pairs:
            prompt_length = len(pair.prompt)
            segments.append(pair.prompt)
            positions.append(np.arange(prompt_length))
            offset += prompt_length
            last_of_prompt = np.array([offset - 1])
            for inputs in (pair.chosen[:-1], pair.rejected[:-1]):
                segments.append(inputs)
                positions.append(prompt_length + np.arange(len(inputs)))
                source_indices += [last_of_prompt, offset + np.arange(len(inputs))]
                offset += len(inputs)

        self.tokens = _concatenate(_pad_streams(segments, streams), device)
        self.positions = _concatenate(positions, device)
        self.targets = _concatenate(_pad_streams(completions, streams), device)
        # For each target, the index of the input token that predicts it.
        self.source_indices = _concatenate(source_indices, device)
        self.segment_lengths = [len(segment) for segment in segments]  # three for each pair
        self.completion_lengths = [len(completion) for completion in completions]
        # These two show whether a Hugging Face model supports packing: the windows that `attend`
        # was called with, and the attention arguments that the model passed and `attend` lacks.
        self.used_windows: set[int | None] = set()
        self.ignored_arguments: set[str] = set()
        self._mask = functools.cache(self._make_mask)

    def sum_per_completion(self, per_target: torch.Tensor) -> torch.Tensor:
        """Returns the chosen completions' sums in row 0, and the rejected ones' in row 1."""
        sums = [values.sum() for values in per_target.split(self.completion_lengths)]
        return torch.stack(sums).view(-1, 2).T

    # The shapes differ in every batch, so each call would be compiled again.
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def attend(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        window: int | None = None,
        scale: float | None = None,
    ) -> torch.Tensor:
        """Computes causal attention within each pair. Shapes are (1, heads, tokens, width)."""
        self.used_windows.add(window)
        if query.is_cuda and (window or query.dtype == torch.float32):
            # On CUDA, grouped heads need flash attention, which takes neither a mask nor float32.
            repeats = query.shape[1] // key.shape[1]
            key = key.repeat_interleave(repeats, 1)
            value = value.repeat_interleave(repeats, 1)
        if len(self.positions) <= _MAX_MASKED_TOKENS:
            return _attention(query, key, value, attn_mask=self._mask(window), scale=scale)
        queries, keys, values = (x.split(self.segment_lengths, dim=2) for x in (query, key, value))
        results = []
        for prompt in range(0, len(self.segment_lengths), 3):
            chosen, rejected = prompt + 1, prompt + 2
            # The prompt's own queries are computed once, together with the chosen completion's.
            prompt_and_chosen = torch.cat([queries[prompt], queries[chosen]], dim=2)
            for own_query, side in ((prompt_and_chosen, chosen), (queries[rejected], rejected)):
                if own_query.shape[2]:
                    own_key = torch.cat([keys[prompt], keys[side]], dim=2)
                    own_value = torch.cat([values[prompt], values[side]], dim=2)
                    results.append(_causal_attention(own_query, own_key, own_value, window, scale))
        return torch.cat(results, dim=2)

    def _make_mask(self, window: int | None) -> torch.Tensor:
        lengths = torch.tensor(self.segment_lengths, device=self.positions.device)
        segment = torch.repeat_interleave(lengths)  # each token's segment number
        query_segment, key_segment = segment[:, None], segment[None, :]
        prompt_segment = query_segment - query_segment % 3
        distance = self.positions[:, None] - self.positions[None, :]
        is_in_window = (distance >= 0) & (distance < (window or len(segment)))
        return is_in_window & ((key_segment == query_segment) | (key_segment == prompt_segment))


def _concatenate(arrays: Sequence[np.ndarray], device: torch.device) -> torch.Tensor:
    return torch.from_numpy(np.concatenate(arrays)).to(device, torch.int64)


def _pad_streams(arrays: Sequence[np.ndarray], streams: int) -> Sequence[np.ndarray]:
    """Fills the streams that a text lacks with 0, which means "no token"."""
    if streams == 1:
        return arrays
    return [np.pad(array, ((0, 0), (0, streams - array.shape[1]))) for array in arrays]


def _attention(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, **options: Any
) -> torch.Tensor:
    options["enable_gqa"] = query.shape[1] != key.shape[1]
    return functional.scaled_dot_product_attention(query, key, value, **options)


def _causal_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    window: int | None,
    scale: float | None,
) -> torch.Tensor:
    """Computes attention within one sequence, where `query` covers only the last positions."""
    query_length, length = query.shape[2], key.shape[2]
    if window is None or window >= length:
        if query_length == length:
            return _attention(query, key, value, is_causal=True, scale=scale)
        if query.is_cuda:
            bias = causal_lower_right(query_length, length)  # flash attention accepts this mask
            return _attention(query, key, value, attn_mask=bias, scale=scale)
        window = length
    first_query = length - query_length
    block_size = max(window, _MIN_QUERY_BLOCK)
    positions = torch.arange(length, device=query.device)
    results = []
    for start in range(first_query, length, block_size):
        end = start + block_size
        visible = slice(max(0, start - window), end)
        distance = positions[start:end, None] - positions[None, visible]
        mask = (distance >= 0) & (distance < window)
        block = query[:, :, start - first_query : end - first_query]
        results.append(
            _attention(block, key[:, :, visible], value[:, :, visible], attn_mask=mask, scale=scale)
        )
    return torch.cat(results, dim=2)
