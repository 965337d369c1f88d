"""Console output and the metrics files."""

import io
import json
import time

import pytest

from elasticd.trainer.dpo.errors import RunError
from elasticd.trainer.dpo.flags import parse_flags
from elasticd.trainer.dpo.training.metrics import MetricsLogger
from tests.dpo_runs import REQUIRED_FLAGS


def test_any_text_can_be_shown_in_an_ascii_locale(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.stdout", output := io.TextIOWrapper(io.BytesIO(), "ascii"))
    MetricsLogger(parse_flags([*REQUIRED_FLAGS, "--out_dir", str(tmp_path)]), is_writer=True).log(
        "é"
    )
    assert output.buffer.getvalue() == b"\\xe9\n"


def test_a_torn_metrics_line_is_dropped(tmp_path):
    (tmp_path / "metrics.jsonl").write_text('{"step": 1}\n{"step": 2, "lo')
    with MetricsLogger(
        parse_flags([*REQUIRED_FLAGS, "--out_dir", str(tmp_path)]), is_writer=True
    ) as logger:
        logger.start(1, 2, {})
    assert (tmp_path / "metrics.jsonl").read_text() == '{"step": 1}\n'


def test_a_metrics_line_survives_a_brief_storage_error(tmp_path, monkeypatch):
    logger = MetricsLogger(
        parse_flags([*REQUIRED_FLAGS, "--out_dir", str(tmp_path)]), is_writer=True
    )
    metrics = {"loss": 1, "rewards/accuracies": 1, "rewards/margins": 1}
    (obstacle := tmp_path / "eval.jsonl").mkdir()
    monkeypatch.setattr(time, "sleep", lambda _: None)
    with pytest.raises(RunError, match=r"cannot write .*eval\.jsonl"):
        logger.log_evaluation(1, metrics)
    monkeypatch.setattr(time, "sleep", lambda _: obstacle.rmdir())
    logger.log_evaluation(2, metrics)
    assert json.loads(obstacle.read_text())["step"] == 2
