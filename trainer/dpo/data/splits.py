"""Opens the training and held-out pairs on every rank, and puts them in order."""

from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path

from elasticd.trainer import ElasticSampler, leave_out
from elasticd.trainer.dpo import files
from elasticd.trainer.dpo.collectives import StartupCollectives
from elasticd.trainer.dpo.config import DPOConfig
from elasticd.trainer.dpo.data import dataset, pretokenized, text_pairs
from elasticd.trainer.dpo.data.tokenization import ByteTokenizer, Tokenizer
from elasticd.trainer.dpo.errors import InputError

_LOCAL_SHUFFLE_ROWS = 1024


def read_vocabulary_sizes(config: DPOConfig, ranks: StartupCollectives) -> tuple[int, ...]:
    """Collective. Returns the size of each stream's vocabulary, for the built-in GPT."""
    if not config.is_pretokenized:
        return (ByteTokenizer.VOCAB_SIZE,)
    found = [_open_token_files(name, config, ranks).vocabulary_sizes for name in config.split_names]
    if found[0] != found[-1]:
        raise InputError("the held-out token pairs have another vocabulary than those to train on")
    return found[0]


def open_split(
    name: str,
    config: DPOConfig,
    tokenizer: Tokenizer,
    limits: dataset.LengthLimits,
    ranks: StartupCollectives,
    earlier_format: int | None = None,
) -> dataset.PairDataset:
    """Collective. `name` is train or val. Fills the cache, if it lacks the pairs.

    A run that began on an earlier format keeps its tokens for as long as the cache has them.
    """
    stage, cache = config.local_cache_dir, config.effective_cache_dir
    if not config.is_pretokenized:
        source = text_pairs.TextPairFile(
            _split_path(name, config),
            tokenizer,
            limits,
            config.ignored_columns,
            config.strings_as_chat,
        )
        summary = None
        if earlier_format:
            summary = _broadcast_summary(ranks, lambda: text_pairs.find_v1_cache(source, cache))
        summary = summary or text_pairs.build_cache(
            source, cache, config.out_dir / "tokenising", ranks
        )
        return dataset.PairDataset(summary, stage)
    original = _open_token_files(name, config, ranks)
    metas, info = _companion_path(name, "metas", config), _companion_path(name, "info", config)

    def prepare() -> dataset.DatasetSummary:
        if earlier_format:
            folder = pretokenized.token_cache_dir(
                original, metas, info, limits, cache, earlier_format
            )
            if earlier := dataset.find_cached(folder, metas):
                return earlier
        return pretokenized.build_cache(original, metas, info, limits, cache)

    summary = _broadcast_summary(ranks, prepare)
    assert summary is not None
    store = replace(original, path=files.copy_to_local_cache(original.path, stage))
    return dataset.PairDataset(summary, stage, store.read_model_tokens)


def _broadcast_summary(
    ranks: StartupCollectives, work: Callable[[], dataset.DatasetSummary | None]
) -> dataset.DatasetSummary | None:
    """Gives every rank the summary that `work` returns on the first."""
    fields = ranks.run_on_rank0(lambda: asdict(summary) if (summary := work()) else None)
    return dataset.DatasetSummary(**fields) if fields else None


def _open_token_files(
    name: str, config: DPOConfig, ranks: StartupCollectives
) -> pretokenized.TokenPairFiles:
    path, info_path = _split_path(name, config), _companion_path(name, "info", config)
    beyond, modelled = config.data_coarse_n_codebooks, 1 + config.coarse_n_codebooks
    streams = None if beyond is None else 1 + beyond
    fields = ranks.run_on_rank0(
        lambda: pretokenized.read_info(info_path, config.t_data_memmap, streams).model_dump()
    )
    info = pretokenized.TokenFileInfo(**fields)
    if modelled > info.streams:
        raise InputError(f"{path} has {info.streams} streams: lower --coarse_n_codebooks")
    return pretokenized.TokenPairFiles(path, info, modelled)


def _split_path(name: str, config: DPOConfig) -> Path:
    return config.data_dir / str(getattr(config, f"{name}_filename"))


def _companion_path(name: str, kind: str, config: DPOConfig) -> Path:
    """Returns the metas or the info file of token pairs."""
    if given := getattr(config, f"{name}_{kind}_filename"):
        return config.data_dir / str(given)
    return _split_path(name, config).with_suffix(".jsonl" if kind == "metas" else ".json")


class SampleOrder:
    """A step's samples depend on nothing but the step."""

    def __init__(self, config: DPOConfig, size: int, global_batch_size: int) -> None:
        self._size, self._seed = size, config.full_seed
        self._is_local_shuffle = config.local_shuffle_data and not config.shuffle_data
        self._sampler = ElasticSampler(size, 1, seed=self._seed, shuffle=config.shuffle_data)
        leave_out(self._sampler)  # the recipe has all that decides the order
        self._batch_size = global_batch_size
        self.digest = files.hash_values(self._sampler.state_dict(), self._is_local_shuffle)

    def samples_for_step(self, step: int) -> list[int]:
        """Steps count from 1."""
        return [
            self.sample_at(n) for n in range((step - 1) * self._batch_size, step * self._batch_size)
        ]

    def sample_at(self, position: int) -> int:
        if not self._is_local_shuffle:
            return self._sampler.global_batch(position)[0]
        epoch, index = divmod(position, self._size)
        start = index - index % _LOCAL_SHUFFLE_ROWS
        rows = min(_LOCAL_SHUFFLE_ROWS, self._size - start)
        block = ElasticSampler(rows, 1, seed=self._seed * self._size + start)
        return start + block.global_batch(epoch * rows + index - start)[0]
