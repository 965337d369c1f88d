"""Opens the training and held-out pairs on every rank, and puts them in order."""

from dataclasses import dataclass

from elasticd.trainer import ElasticSampler
from elasticd.trainer.dpo import data, files, token_pairs
from elasticd.trainer.dpo.config import Config
from elasticd.trainer.dpo.errors import InputError
from elasticd.trainer.dpo.parallel import World
from elasticd.trainer.dpo.texts import ByteTokenizer, Tokenizer

_LOCAL_ROWS = 1024


@dataclass(frozen=True)
class Split:
    pairs: data.Pairs
    vocabularies: tuple[int, ...]  # that the built-in GPT needs, by stream


def open_split(
    name: str, config: Config, tokenizer: Tokenizer, limits: data.Limits, world: World
) -> Split:
    """`name` is train or val. The first rank fills the cache, if it has to be."""
    path = config.data_dir / getattr(config, f"{name}_filename")
    stage, cache = config.local_cache_dir, config.cache
    if not config.has_token_pairs:
        summary = world.on_first(lambda: data.prepare_texts(path, tokenizer, limits, cache))
        return Split(data.Pairs(summary, stage), (ByteTokenizer.SIZE,))
    metas, info = (
        config.data_dir / given if (given := getattr(config, flag)) else path.with_suffix(suffix)
        for flag, suffix in (
            (f"{name}_metas_filename", ".jsonl"),
            (f"{name}_info_filename", ".json"),
        )
    )
    beyond, modelled = config.data_coarse_n_codebooks, 1 + config.coarse_n_codebooks
    streams = None if beyond is None else 1 + beyond
    about = world.on_first(lambda: token_pairs.read_info(info, config.t_data_memmap, streams))
    if modelled > about.streams:
        raise InputError(f"{path} has {about.streams} streams: lower --coarse_n_codebooks")
    original = token_pairs.Store(path, about, modelled)
    summary = world.on_first(lambda: token_pairs.prepare(original, metas, info, limits, cache))
    store = token_pairs.Store(files.staged(path, stage), about, modelled)
    return Split(data.Pairs(summary, stage, store.for_model), store.vocabularies)


class Order:
    """A step's samples depend on nothing but the step."""

    def __init__(self, config: Config, size: int, global_batch_size: int) -> None:
        self._size, self._seed = size, config.full_seed
        self._is_local = config.local_shuffle_data and not config.shuffle_data
        self._sampler = ElasticSampler(size, 1, seed=self._seed, shuffle=config.shuffle_data)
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
