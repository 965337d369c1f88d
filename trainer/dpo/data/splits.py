"""Opens the training and held-out pairs on every rank, and defines the order of the samples."""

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
    token_files = [_open_token_file(split, config, ranks) for split in config.split_names]
    train, val = token_files[0], token_files[-1]
    if train.vocabulary_sizes != val.vocabulary_sizes:
        raise InputError(
            f"{val.path} has a vocabulary of {val.info.vocabulary}, but {train.path} has "
            f"{train.info.vocabulary}: pack both with the same --vocabulary"
        )
    return train.vocabulary_sizes


def open_split(
    split: str,
    config: DPOConfig,
    tokenizer: Tokenizer,
    limits: dataset.LengthLimits,
    ranks: StartupCollectives,
    earlier_format: int | None = None,
) -> dataset.PairDataset:
    """Collective. Opens the "train" or the "val" split, and caches it first if necessary.

    A run that started on an earlier cache format keeps its tokens for as long as that cache exists.
    """
    if config.is_pretokenized:
        return _open_token_split(split, config, limits, ranks, earlier_format)
    cache_dir = config.effective_cache_dir
    source = text_pairs.TextPairFile(
        path=_split_path(split, config),
        tokenizer=tokenizer,
        limits=limits,
        ignored_columns=config.ignored_columns,
        strings_are_chat=config.strings_as_chat,
    )
    summary = None
    if earlier_format:
        summary = _broadcast_summary(ranks, lambda: text_pairs.find_v1_cache(source, cache_dir))
    if summary is None:
        summary = text_pairs.build_cache(source, cache_dir, config.out_dir / "tokenising", ranks)
    return dataset.PairDataset(summary, config.local_cache_dir)


def _open_token_split(
    split: str,
    config: DPOConfig,
    limits: dataset.LengthLimits,
    ranks: StartupCollectives,
    earlier_format: int | None,
) -> dataset.PairDataset:
    tokens = _open_token_file(split, config, ranks)
    metas_path = _companion_path(split, "metas", config)
    info_path = _companion_path(split, "info", config)
    summary = _broadcast_summary(
        ranks,
        lambda: pretokenized.build_cache(
            tokens, metas_path, info_path, limits, config.effective_cache_dir, earlier_format
        ),
    )
    assert summary is not None
    local = replace(tokens, path=files.copy_to_local_cache(tokens.path, config.local_cache_dir))
    return dataset.PairDataset(summary, config.local_cache_dir, local.read_model_tokens)


def _broadcast_summary(
    ranks: StartupCollectives, work: Callable[[], dataset.DatasetSummary | None]
) -> dataset.DatasetSummary | None:
    """Runs `work` on rank 0, and returns its summary on every rank."""
    fields = ranks.run_on_rank0(lambda: asdict(summary) if (summary := work()) else None)
    return dataset.DatasetSummary(**fields) if fields else None


def _open_token_file(
    split: str, config: DPOConfig, ranks: StartupCollectives
) -> pretokenized.TokenFile:
    path = _split_path(split, config)
    info_path = _companion_path(split, "info", config)
    extra_streams = config.data_coarse_n_codebooks
    stored_streams = None if extra_streams is None else 1 + extra_streams
    fields = ranks.run_on_rank0(
        lambda: pretokenized.read_info(info_path, config.t_data_memmap, stored_streams).model_dump()
    )
    info = pretokenized.TokenFileInfo(**fields)
    modeled_streams = 1 + config.coarse_n_codebooks
    if modeled_streams > info.streams:
        raise InputError(
            f"{path} has {info.streams} streams: lower --coarse_n_codebooks to {info.streams - 1}"
        )
    return pretokenized.TokenFile(path, info, modeled_streams)


def _split_path(split: str, config: DPOConfig) -> Path:
    return config.data_dir / str(getattr(config, f"{split}_filename"))


def _companion_path(split: str, kind: str, config: DPOConfig) -> Path:
    """Returns the "metas" or the "info" file of token pairs."""
    if given := getattr(config, f"{split}_{kind}_filename"):
        return config.data_dir / str(given)
    return _split_path(split, config).with_suffix(".jsonl" if kind == "metas" else ".json")


class SampleOrder:
    """Maps a step to its sample ids. The result does not depend on the world size."""

    def __init__(self, config: DPOConfig, size: int, global_batch_size: int) -> None:
        self._size = size
        self._seed = config.full_seed
        self._batch_size = global_batch_size
        self._is_local_shuffle = config.local_shuffle_data and not config.shuffle_data
        self._sampler = ElasticSampler(size, 1, seed=self._seed, shuffle=config.shuffle_data)
        # The run signature already saves everything that determines the order.
        leave_out(self._sampler)
        self.digest = files.hash_values(self._sampler.state_dict(), self._is_local_shuffle)

    def samples_for_step(self, step: int) -> list[int]:
        """Steps count from 1."""
        positions = range((step - 1) * self._batch_size, step * self._batch_size)
        return [self.sample_at(position) for position in positions]

    def sample_at(self, position: int) -> int:
        """Positions count from 0, and continue across epochs."""
        if not self._is_local_shuffle:
            return self._sampler.global_batch(position)[0]
        epoch, index = divmod(position, self._size)
        block_start = index - index % _LOCAL_SHUFFLE_ROWS
        block_size = min(_LOCAL_SHUFFLE_ROWS, self._size - block_start)
        block = ElasticSampler(block_size, 1, seed=self._seed * self._size + block_start)
        return block_start + block.global_batch(epoch * block_size + index - block_start)[0]
