"""Cutting pairs to the limits, and caching them."""

import pytest

from elasticd.trainer.dpo.data import dataset, text_pairs, tokenization
from elasticd.trainer.dpo.data.tokenization import ByteTokenizer
from elasticd.trainer.dpo.errors import InputError
from tests.unit.trainer.dpo.data.helpers import ANSWERS, ROW, as_lines, decoded, prepare


def test_useless_rows_are_dropped_and_counted_and_long_ones_cut(tmp_path):
    table = [
        ("p", "a", "a"),
        ("p" * 9, "a", "b"),
        ("p", "a" * 9, "a" * 10),
        ("pq", "abcdefgh", "x"),
    ]
    content = as_lines(
        [dict(zip(("prompt", "chosen", "rejected"), row, strict=True)) for row in table * 2]
    )
    summary = prepare(tmp_path, "a.jsonl", content, block=8)
    assert str(summary).split("; ")[1:] == [
        "2 cut to the limits",
        "dropped 2 with equal completions (the first at line 1)",
        "dropped 2 whose prompt alone fills --block_size (the first at line 2)",
        "dropped 2 that differ only beyond the limits (the first at line 3)",
    ]
    with pytest.raises(InputError, match="8 of 8 pairs would be cut or dropped"):
        summary.validate(0.99)
    summary.validate(1)
    pairs = dataset.PairDataset(summary, None)
    assert [decoded(segment[:, 0]) for segment in pairs[1].segments] == ["<pq", "abcde", "x>"]
    assert pairs.describe_samples([1]) == f"sample 1 ({tmp_path}/a.jsonl, line 8)"
    pairs = dataset.PairDataset(prepare(tmp_path, "a.jsonl", content, prompt=2, completion=2), None)
    assert [decoded(segment[:, 0]) for segment in pairs[1].segments] == ["<q", "ab", "x>"]


def test_only_a_changed_file_or_a_corrupt_cache_is_tokenized_again(tmp_path, monkeypatch):
    calls, tokenize = [], tokenization.tokenize_pairs
    monkeypatch.setattr(
        tokenization, "tokenize_pairs", lambda *args: calls.append(1) or tokenize(*args)
    )
    first = prepare(tmp_path, "a.jsonl", ROW)
    assert (prepare(tmp_path, "b.jsonl", ROW).digest, len(calls)) == (first.digest, 1)
    assert prepare(tmp_path, "a.jsonl", ROW.replace("2", "4")).digest != first.digest
    (tmp_path / first.directory / "tokens").write_bytes(b"")
    assert (prepare(tmp_path, "a.jsonl", ROW), len(calls)) == (first, 3)


def test_tokenizing_resumes_after_a_fault(tmp_path, monkeypatch):
    content = as_lines([{"prompt": str(number), **ANSWERS} for number in range(5)])
    (tmp_path / "undisturbed").mkdir()
    expected = prepare(tmp_path / "undisturbed", "a.jsonl", content)
    batches, tokenize = [], tokenization.tokenize_pairs

    def fail_once(pairs, tokenizer):
        batches.append([pair.prompt.value for pair in pairs])
        assert len(batches) != 2, "a fault"
        return tokenize(pairs, tokenizer)

    monkeypatch.setattr(text_pairs, "_SHARD_ROWS", 2)
    monkeypatch.setattr(tokenization, "tokenize_pairs", fail_once)
    with pytest.raises(AssertionError, match="a fault"):
        prepare(tmp_path, "a.jsonl", content)
    assert prepare(tmp_path, "a.jsonl", content).digest == expected.digest
    assert batches == [["0", "1"], ["2", "3"], ["2", "3"], ["4"]]
    assert not (tmp_path / "work").exists()


def test_a_cache_of_the_first_release_is_not_used_if_it_dropped_the_prompt(tmp_path):
    cache, limits = tmp_path / "cache", dataset.LengthLimits(64)
    entry = dataset.PendingPair(
        1, dataset.PreferencePair(*map(dataset.to_token_array, ([0], [1], [2])))
    )
    for column, is_used in (("prompt", True), ("question", False)):
        (path := tmp_path / f"{column}.jsonl").write_text(as_lines([{column: "q", **ANSWERS}]))
        source = text_pairs.TextPairFile(path, ByteTokenizer(), limits)
        directory = dataset.dataset_cache_dir(
            cache, source.cache_key(cache), limits, cache_format=1
        )
        summary = dataset.write_cache(directory, path, [entry], limits)
        assert text_pairs.find_v1_cache(source, cache) == (summary if is_used else None)


def test_a_cache_of_the_first_release_is_used_for_a_file_that_is_no_longer_read(tmp_path):
    cache, limits = tmp_path / "cache", dataset.LengthLimits(64)
    (path := tmp_path / "a.jsonl").write_text(ROW, "utf-16")
    source = text_pairs.TextPairFile(path, ByteTokenizer(), limits)
    directory = dataset.dataset_cache_dir(cache, source.cache_key(cache), limits, cache_format=1)
    pair = dataset.PreferencePair(*map(dataset.to_token_array, ([0], [1], [2])))
    summary = dataset.write_cache(directory, path, [dataset.PendingPair(1, pair)], limits)
    assert text_pairs.find_v1_cache(source, cache) == summary


def test_a_summary_that_names_its_directory_as_the_first_release_did_is_read(tmp_path):
    summary = prepare(tmp_path, "a.jsonl", ROW)
    (path,) = tmp_path.glob("cache/pairs-*/summary")
    path.write_text(path.read_text().replace('"directory":', '"folder":'))
    assert dataset.find_cached(path.parent, tmp_path / "a.jsonl") == summary
