"""DPO and IPO. Every function returns one value for each pair."""

from dataclasses import dataclass

import torch
from torch.nn import functional


@dataclass(frozen=True)
class PairScores:
    """Row 0 is the chosen completions and row 1 the rejected ones."""

    policy: torch.Tensor  # sums of log-probabilities
    reference: torch.Tensor
    lengths: torch.Tensor

    @property
    def log_ratios(self) -> torch.Tensor:
        return self.policy - self.reference


def pair_losses(scores: PairScores, kind: str, beta: float, smoothing: float = 0.0) -> torch.Tensor:
    chosen, rejected = scores.log_ratios / scores.lengths if kind == "ipo" else scores.log_ratios
    margin: torch.Tensor = chosen - rejected
    if kind in ("ipo", "ipo_sum"):
        return (margin - 1 / (2 * beta)).square()
    as_labelled = -functional.logsigmoid(beta * margin)
    if_flipped = -functional.logsigmoid(-beta * margin)
    if kind == "robust":
        return ((1 - smoothing) * as_labelled - smoothing * if_flipped) / (1 - 2 * smoothing)
    return (1 - smoothing) * as_labelled + smoothing * if_flipped


def pair_metrics(scores: PairScores, beta: float) -> dict[str, torch.Tensor]:
    """Under TRL's names."""
    chosen, rejected = beta * scores.log_ratios
    return {
        "rewards/chosen": chosen,
        "rewards/rejected": rejected,
        "rewards/margins": chosen - rejected,
        "rewards/accuracies": (chosen > rejected).float(),
        "logps/chosen": scores.policy[0],
        "logps/rejected": scores.policy[1],
    }
