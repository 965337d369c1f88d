"""One step, one evaluation, one share of the reference pass. Each is collective, and gives the
same result at any world size."""

import contextlib
import math
from collections.abc import Iterator, Sequence

import torch
import torch.distributed as dist
from torch.distributed.fsdp import FSDPModule
from torch.nn.attention import SDPBackend, sdpa_kernel

from elasticd.trainer import Unplanned
from elasticd.trainer.dpo import distributed
from elasticd.trainer.dpo.config import DPOConfig
from elasticd.trainer.dpo.data.dataset import PairDataset
from elasticd.trainer.dpo.data.packing import DUMMY_PAIR, PackedBatch
from elasticd.trainer.dpo.errors import RunError
from elasticd.trainer.dpo.models import parallelize
from elasticd.trainer.dpo.models.policy import PolicyModel
from elasticd.trainer.dpo.training.losses import PairScores, pair_losses, pair_metrics
from elasticd.trainer.dpo.training.reference_cache import ReferenceCache

_PREFER_FLASH = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_SDPA_BACKENDS = {"tao": _PREFER_FLASH, "flash": _PREFER_FLASH, "math": [SDPBackend.MATH]}
_EVAL_CHUNK_PAIRS = 4096


class NonFiniteStepError(RunError):
    """The weights are still those of the step before."""


class DPOTrainer:
    def __init__(
        self, config: DPOConfig, policy: PolicyModel, world: distributed.DistributedContext
    ) -> None:
        self._config, self.policy, self._world = config, policy, world
        with Unplanned():
            parallelize.apply_fsdp(policy, config, world)
        self.optimizer = torch.optim.AdamW(policy.parameters(), weight_decay=0.0, fused=True)
        self._batch_size = 1 if policy.scores_depend_on_batch else config.batch_size
        self.eval_batch_size = config.eval_loss_batch_size or config.batch_size
        if policy.scores_depend_on_batch:
            self.eval_batch_size = 1

    def train_step(
        self,
        data: ReferenceCache,
        samples: Sequence[int],
        rate: float,
        grad_clip: float,
        is_first: bool = False,
    ) -> dict[str, float]:
        """A step that is not finite is tried once more, since hardware can err too."""
        passes = self._config.gradient_accumulation_steps
        at_once = min(self._batch_size, math.ceil(len(samples) / (self._world.size * passes)))
        for _ in range(2):
            self.optimizer.zero_grad()
            values = self._run_batch(data, samples, at_once, is_first)
            norm = parallelize.clip_gradients(self.policy, grad_clip or math.inf)
            metrics = {name: row.mean().item() for name, row in values.items()}
            if math.isfinite(metrics["loss"] + norm.item()):
                for group in self.optimizer.param_groups:
                    group["lr"] = rate
                with Unplanned():
                    self.optimizer.step()
                self.optimizer.zero_grad()
                return {**metrics, "grad_norm": norm.item(), "learning_rate": rate}
        odd = [n for n, loss in zip(samples, values["loss"], strict=True) if not loss.isfinite()]
        what = (
            f"the loss of {data.dataset.describe_samples(odd)}"
            if odd
            else f"the gradient of {data.dataset.describe_samples(samples)}"
        )
        raise NonFiniteStepError(
            f"{what} is not finite, twice in a row: check the data and --learning_rate"
        )

    @torch.no_grad()
    def evaluate(self, data: ReferenceCache) -> dict[str, float]:
        count, at_once = data.sample_range.count, _EVAL_CHUNK_PAIRS
        totals: dict[str, float] = {}
        for start in range(0, count, at_once):
            samples = range(start, min(start + at_once, count))
            for name, row in self._run_batch(data, samples, self.eval_batch_size).items():
                totals[name] = totals.get(name, 0) + row.sum().item() / count
        return totals

    @torch.no_grad()
    def score_pairs(self, pairs: PairDataset, samples: Sequence[int]) -> torch.Tensor:
        sums = torch.zeros(2, len(samples), device=self._world.device)
        for places, batch in self._microbatches(pairs, samples, self.eval_batch_size):
            sums[:, places] = batch.sum_per_completion(self.policy(batch))[:, : len(places)]
        dist.all_reduce(sums)
        return sums.cpu()

    def reshard(self) -> None:
        """A pass without gradients leaves the outer weights gathered."""
        assert isinstance(self.policy, FSDPModule)
        for module in self.policy.modules():
            if isinstance(module, FSDPModule):
                module.reshard()

    def _run_batch(
        self, data: ReferenceCache, samples: Sequence[int], at_once: int, is_first: bool = False
    ) -> dict[str, torch.Tensor]:
        """Returns the loss and the metrics of each sample. Their means are the step's."""
        config, device = self._config, self._world.device
        reference = data.get_log_probs(samples).to(device)
        records = map(data.dataset.index_entry, samples)
        lengths = torch.tensor(
            [(r.chosen_length, r.rejected_length) for r in records], device=device
        ).T
        sums, mean_length = torch.zeros_like(reference), lengths[0].float().mean()

        def losses_of(scores: PairScores) -> torch.Tensor:
            losses = pair_losses(
                scores, config.effective_loss_type, config.dpo_beta, config.label_smoothing
            )
            return losses - config.sft_loss_scale * scores.policy[0] / mean_length

        for places, batch in self._microbatches(data.dataset, samples, at_once):
            own = batch.sum_per_completion(self.policy(batch))[:, : len(places)]
            if own.requires_grad:
                losses = losses_of(PairScores(own, reference[:, places], lengths[:, places]))
                # FSDP averages gradients over the ranks, and we want the mean over the pairs.
                (losses.sum() * self._world.size / len(samples)).backward()
            sums[:, places] = own.detach()
        dist.all_reduce(sums)
        scores = PairScores(sums, reference, lengths)
        if is_first:
            self._check_reference(data, scores)
        return {"loss": losses_of(scores), **pair_metrics(scores, config.dpo_beta)}

    def _check_reference(self, data: ReferenceCache, scores: PairScores) -> None:
        """Before the first update, the policy is the reference and must give the same scores."""
        gap = (scores.log_ratios.abs().sum() / scores.lengths.sum()).item()
        if gap > self._config.score_tolerance:
            raise RunError(
                f"the first weights score the first batch differently from the reference, by "
                f"{gap:.3g} a token: delete {data.directory}. If that does not help, the model's "
                "scores depend on the batch: give --batch_size 1 and --eval_loss_batch_size 1"
            )

    def _microbatches(
        self, pairs: PairDataset, samples: Sequence[int], at_once: int
    ) -> Iterator[tuple[list[int], PackedBatch]]:
        """This rank's share, by place in `samples`. Every rank must make every FSDP call, so one
        that has run out takes a filler, which counts for nothing."""
        world, kernels = self._world, _SDPA_BACKENDS.get(self._config.attention_type)
        share = _balance_across_ranks([pairs.count_tokens([n]) for n in samples], world.size)[
            world.rank
        ]
        with sdpa_kernel(kernels, set_priority=True) if kernels else contextlib.nullcontext():
            for start in range(0, math.ceil(len(samples) / world.size), at_once):
                places = share[start : start + at_once]
                own = [pairs[samples[place]] for place in places] or [DUMMY_PAIR]
                yield places, PackedBatch(own, self.policy.streams, world.device)
        if not torch.is_grad_enabled():
            self.reshard()


def _balance_across_ranks(lengths: Sequence[int], ranks: int) -> list[list[int]]:
    """Deals the longest first, back and forth, so that no rank waits long for another."""
    shares: list[list[int]] = [[] for _ in range(ranks)]
    for turn, place in enumerate(sorted(range(len(lengths)), key=lambda place: -lengths[place])):
        lap, seat = divmod(turn, ranks)
        shares[ranks - 1 - seat if lap % 2 else seat].append(place)
    return shares
