"""The DPO and IPO losses, and their metrics. Every function returns one value for each pair."""

from dataclasses import dataclass

import torch
from torch.nn import functional

from elasticd.trainer.dpo.config import LossType


@dataclass(frozen=True)
class PairScores:
    """In each tensor, row 0 holds the chosen completions and row 1 the rejected ones."""

    policy: torch.Tensor  # sums of log-probabilities
    reference: torch.Tensor
    lengths: torch.Tensor

    @property
    def log_ratios(self) -> torch.Tensor:
        return self.policy - self.reference


def pair_losses(
    scores: PairScores, loss_type: LossType, beta: float, smoothing: float = 0.0
) -> torch.Tensor:
    log_ratios = scores.log_ratios
    if loss_type == "ipo":
        log_ratios = log_ratios / scores.lengths
    margin = log_ratios[0] - log_ratios[1]
    if loss_type in ("ipo", "ipo_sum"):
        return (margin - 1 / (2 * beta)).square()
    as_labeled = -functional.logsigmoid(beta * margin)
    if_flipped = -functional.logsigmoid(-beta * margin)
    if loss_type == "robust":
        return ((1 - smoothing) * as_labeled - smoothing * if_flipped) / (1 - 2 * smoothing)
    return (1 - smoothing) * as_labeled + smoothing * if_flipped


def pair_metrics(scores: PairScores, beta: float) -> dict[str, torch.Tensor]:
    """Returns the metrics under the names that TRL uses."""
    chosen, rejected = beta * scores.log_ratios
    return {
        "rewards/chosen": chosen,
        "rewards/rejected": rejected,
        "rewards/margins": chosen - rejected,
        "rewards/accuracies": (chosen > rejected).float(),
        "logps/chosen": scores.policy[0],
        "logps/rejected": scores.policy[1],
    }
