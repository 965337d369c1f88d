"""Opens the training and held-out pairs on every rank, and puts them in order."""

from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path

from elasticd.trainer import ElasticSampler, leave_out
from elasticd.trainer.dpo import data, files, text_pairs, token_pairs
from elasticd.trainer.dpo.config import Config
from elasticd.trainer.dpo.errors import InputError
from elasticd.trainer.dpo.ranks import Ranks
from elasticd.trainer.dpo.texts import ByteTokenizer, Tokenizer

_LOCAL_ROWS = 1024


def vocabularies(config: Config, ranks: Ranks) -> tuple[int, ...]:
    """Collective. Returns the size of each stream's vocabulary, for the built-in GPT."""
    if not config.has_token_pairs:
        return (ByteTokenizer.SIZE,)
    found = [_open_store(name, config, ranks).vocabularies for name in config.split_names]
    if found[0] != found[-1]:
        raise InputError("the held-out token pairs have another vocabulary than those to train on")
    return found[0]


def open_pairs(
    name: str,
    config: Config,
    tokenizer: Tokenizer,
    limits: data.Limits,
    ranks: Ranks,
    earlier_format: int | None = None,
) -> data.Pairs:
    """Collective. `name` is train or val. Fills the cache, if it lacks the pairs.

    A run that began on an earlier format keeps its tokens for as long as the cache has them.
    """
    stage, cache = config.local_cache_dir, config.cache
    if not config.has_token_pairs:
        source = text_pairs.Source(
            _path(name, config), tokenizer, limits, config.ignored_columns, config.strings_as_chat
        )
        summary = None
        if earlier_format:
            summary = _share(ranks, lambda: text_pairs.find_first_format(source, cache))
        summary = summary or text_pairs.prepare(source, cache, config.out_dir / "tokenising", ranks)
        return data.Pairs(summary, stage)
    original = _open_store(name, config, ranks)
    metas, info = _companion(name, "metas", config), _companion(name, "info", config)

    def prepare() -> data.Summary:
        if earlier_format:
            folder = token_pairs.cache_folder(original, metas, info, limits, cache, earlier_format)
            if earlier := data.find(folder, metas):
                return earlier
        return token_pairs.prepare(original, metas, info, limits, cache)

    summary = _share(ranks, prepare)
    assert summary is not None
    store = replace(original, path=files.staged(original.path, stage))
    return data.Pairs(summary, stage, store.for_model)


def _share(ranks: Ranks, work: Callable[[], data.Summary | None]) -> data.Summary | None:
    """Gives every rank the summary that `work` returns on the first."""
    fields = ranks.on_first(lambda: asdict(summary) if (summary := work()) else None)
    return data.Summary(**fields) if fields else None


def _open_store(name: str, config: Config, ranks: Ranks) -> token_pairs.Store:
    path, info_path = _path(name, config), _companion(name, "info", config)
    beyond, modelled = config.data_coarse_n_codebooks, 1 + config.coarse_n_codebooks
    streams = None if beyond is None else 1 + beyond
    fields = ranks.on_first(
        lambda: token_pairs.read_info(info_path, config.t_data_memmap, streams).model_dump()
    )
    info = token_pairs.Info(**fields)
    if modelled > info.streams:
        raise InputError(f"{path} has {info.streams} streams: lower --coarse_n_codebooks")
    return token_pairs.Store(path, info, modelled)


def _path(name: str, config: Config) -> Path:
    return config.data_dir / str(getattr(config, f"{name}_filename"))


def _companion(name: str, kind: str, config: Config) -> Path:
    """Returns the metas or the info file of token pairs."""
    if given := getattr(config, f"{name}_{kind}_filename"):
        return config.data_dir / str(given)
    return _path(name, config).with_suffix(".jsonl" if kind == "metas" else ".json")


class Order:
    """A step's samples depend on nothing but the step."""

    def __init__(self, config: Config, size: int, global_batch_size: int) -> None:
        self._size, self._seed = size, config.full_seed
        self._is_local = config.local_shuffle_data and not config.shuffle_data
        self._sampler = ElasticSampler(size, 1, seed=self._seed, shuffle=config.shuffle_data)
        leave_out(self._sampler)  # the recipe has all that decides the order
        self._batch_size = global_batch_size
        self.name = files.digest_of(self._sampler.state_dict(), self._is_local)

    def batch(self, step: int) -> list[int]:
        """Steps count from 1."""
        return [self.at(n) for n in range((step - 1) * self._batch_size, step * self._batch_size)]

    def at(self, position: int) -> int:
        if not self._is_local:
            return self._sampler.global_batch(position)[0]
        epoch, index = divmod(position, self._size)
        start = index - index % _LOCAL_ROWS
        rows = min(_LOCAL_ROWS, self._size - start)
        block = ElasticSampler(rows, 1, seed=self._seed * self._size + start)
        return start + block.global_batch(epoch * rows + index - start)[0]
