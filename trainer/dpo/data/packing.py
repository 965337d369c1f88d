"""Pairs as one row of tokens without padding, in which each prompt stands once.

    prompt | chosen | rejected | prompt | chosen | rejected | ...

Both completions go on from the prompt's last position, and neither sees the other. A completion's
last token predicts nothing, and is left out.
"""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.nn import functional
from torch.nn.attention.bias import causal_lower_right

from elasticd.trainer.dpo.data.dataset import PreferencePair, to_token_array

# Up to here, one masked call beats two calls for each pair.
_MAX_MASKED_TOKENS = 384
DUMMY_PAIR = PreferencePair(*[to_token_array([0])] * 3)


class PackedBatch:
    def __init__(self, pairs: Sequence[PreferencePair], streams: int, device: torch.device) -> None:
        self.completion_lengths = [
            len(side) for pair in pairs for side in (pair.chosen, pair.rejected)
        ]
        self.used_windows: set[int | None] = set()  # that it has been attended with
        self.ignored_arguments: set[str] = set()  # that a model gave and `attend` does not have
        parts, positions, sources, at = [], [], [], 0
        for pair in pairs:
            prompt, last = len(pair.prompt), at + len(pair.prompt) - 1
            parts.append(pair.prompt)
            positions.append(np.arange(prompt))
            at += prompt
            for side in (pair.chosen[:-1], pair.rejected[:-1]):
                parts.append(side)
                positions.append(prompt + np.arange(len(side)))
                sources += [np.array([last]), at + np.arange(len(side))]
                at += len(side)
        self.segment_lengths = [len(part) for part in parts]  # three for each pair

        def joined(arrays: Sequence[np.ndarray]) -> torch.Tensor:
            return torch.from_numpy(np.concatenate(arrays)).to(device, torch.int64)

        def widened(arrays: Sequence[np.ndarray]) -> torch.Tensor:
            gaps = [((0, 0), (0, streams - array.shape[1])) for array in arrays]
            return joined([*map(np.pad, arrays, gaps)] if streams > 1 else arrays)

        self.tokens, self.positions = widened(parts), joined(positions)
        self.source_indices = joined(sources)  # the place that predicts each target
        self.targets = widened([side for pair in pairs for side in (pair.chosen, pair.rejected)])
        self._mask = functools.cache(self._make_mask)

    def sum_per_completion(self, of_targets: torch.Tensor) -> torch.Tensor:
        """Row 0 is the chosen completions and row 1 the rejected ones."""
        return (
            torch.stack([part.sum() for part in of_targets.split(self.completion_lengths)])
            .view(-1, 2)
            .T
        )

    # Its shapes are new each time.
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def attend(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        window: int | None = None,
        scale: float | None = None,
    ) -> torch.Tensor:
        """Each has the shape 1, heads, tokens, width."""
        self.used_windows.add(window)
        if query.is_cuda and (window or query.dtype == torch.float32):
            # Only flash attention takes grouped heads there, and it takes no mask and no float32.
            key, value = (
                x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value)
            )
        if len(self.positions) <= _MAX_MASKED_TOKENS:
            return _attention(query, key, value, attn_mask=self._mask(window), scale=scale)
        queries, keys, values = (x.split(self.segment_lengths, dim=2) for x in (query, key, value))
        results = []
        for prompt in range(0, len(self.segment_lengths), 3):
            first = torch.cat(queries[prompt : prompt + 2], dim=2)
            for asking, side in ((first, prompt + 1), (queries[prompt + 2], prompt + 2)):
                if asking.shape[2]:
                    seen = (torch.cat([x[prompt], x[side]], dim=2) for x in (keys, values))
                    results.append(_causal_attention(asking, *seen, window=window, scale=scale))
        return torch.cat(results, dim=2)

    def _make_mask(self, window: int | None) -> torch.Tensor:
        spans = torch.tensor(self.segment_lengths, device=self.positions.device)
        part = torch.repeat_interleave(spans)
        own, others = part[:, None], part[None, :]
        distance = self.positions[:, None] - self.positions[None, :]
        is_near = (distance >= 0) & (distance < (window or len(part)))
        return is_near & ((others == own) | (others == own - own % 3))


def _attention(query: torch.Tensor, key: torch.Tensor, *rest: Any, **options: Any) -> torch.Tensor:
    options["enable_gqa"] = query.shape[1] != key.shape[1]
    return functional.scaled_dot_product_attention(query, key, *rest, **options)


def _causal_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    *,
    window: int | None,
    scale: float | None,
) -> torch.Tensor:
    """The queries are those of the last positions."""
    asked, length = query.shape[2], key.shape[2]
    if window is None or window >= length:
        if asked == length:
            return _attention(query, key, value, is_causal=True, scale=scale)
        if query.is_cuda:  # this lets flash attention do without a mask
            return _attention(query, key, value, causal_lower_right(asked, length), scale=scale)
        window = length
    results, places = [], torch.arange(length, device=query.device)
    for start in range(length - asked, length, max(window, 256)):
        rows, columns = (
            slice(a, start + max(window, 256)) for a in (start, max(0, start - window))
        )
        distance = places[rows, None] - places[None, columns]
        part = query[:, :, rows.start - length + asked : rows.stop - length + asked]
        mask = (distance >= 0) & (distance < window)
        results.append(
            _attention(part, key[:, :, columns], value[:, :, columns], mask, scale=scale)
        )
    return torch.cat(results, dim=2)
