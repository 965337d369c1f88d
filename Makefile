PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

.PHONY: demo test test-unit lint bench clean

demo: $(READY)
	$(BIN)/elasticd demo

test: $(READY)
	$(BIN)/pytest

test-unit: $(READY)
	$(BIN)/pytest tests/unit tests/scenarios

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p elasticd
	$(BIN)/lint-imports --no-logo

bench: $(READY)
	$(BIN)/python -m benchmarks.restart
	$(BIN)/python -m benchmarks.nodes
	$(BIN)/python -m benchmarks.rendezvous

# torch goes first and alone, so that nothing else picks its version.
$(READY): setup.cfg
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet torch==2.13.0
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

clean:
	rm -rf .venv build dist *.egg-info .*_cache .hypothesis
