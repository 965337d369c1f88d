"""The losses, against values that were computed from their formulas."""

import pytest
import torch

from elasticd.trainer.dpo.training.losses import PairScores, pair_losses


@pytest.mark.parametrize(
    ("kind", "beta", "smoothing", "expected"),
    [
        ("dpo", 0.1, 0, 0.554355),
        ("dpo", 0.1, 0.1, 0.584355),
        ("robust", 0.1, 0.1, 0.516855),
        ("ipo", 0.1, 0, 16),
        ("ipo", 20, 0, 0.950625),
        ("ipo_sum", 0.1, 0, 4),
        ("ipo_sum", 20, 0, 8.850625),
    ],
)
def test_losses(kind, beta, smoothing, expected):
    policy, reference = torch.tensor([[-3.0], [-8.0]]), torch.tensor([[-5.0], [-7.0]])
    scores = PairScores(policy, reference, lengths=torch.tensor([[4], [2]]))
    assert pair_losses(scores, kind, beta, smoothing).item() == pytest.approx(expected, abs=2e-6)
