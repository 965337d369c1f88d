PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

.PHONY: demo test test-unit lint soak gpu-check peers bench bench-parts clean

demo: $(READY)
	$(BIN)/elasticd demo

# The tests start hundreds of agents, which would each compile the source where Python may not cache.
test: $(READY)
	$(BIN)/python -m compileall -q elasticd agent trainer
	$(BIN)/pytest --numprocesses 2 --dist worksteal --durations 25

test-unit: $(READY)
	$(BIN)/pytest tests/unit

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p elasticd
	$(BIN)/lint-imports --no-logo

soak: $(READY)
	$(BIN)/python -m tests.soak.soak

gpu-check: $(READY)
	$(BIN)/pytest tests/gpu -v

# Those with a launcher also get elasticd, for the DPO trainer that they are to run.
peers:
	for peer in nvidia dlrover torchft; do \
	  $(PYTHON) -m venv .peers/$$peer && .peers/$$peer/bin/pip install --quiet torch==2.13.0 || exit; \
	done
	.peers/nvidia/bin/pip install --quiet -e . transformers nvidia-resiliency-ext==0.4.1
	.peers/dlrover/bin/pip install --quiet -e . transformers protobuf 'dlrover[k8s,torch]==0.6.1'
	.peers/torchft/bin/pip install --quiet numpy torchft==0.2.0 opentelemetry-sdk==1.39.1

bench: $(READY)
	$(BIN)/python -m compileall -q elasticd agent trainer
	$(BIN)/python -m benchmarks.restart
	$(BIN)/python -m benchmarks.in_process
	$(BIN)/python -m benchmarks.goodput

bench-parts: $(READY)
	$(BIN)/python -m benchmarks.nodes
	$(BIN)/python -m benchmarks.rendezvous
	$(BIN)/python -m benchmarks.detection
	$(BIN)/python -m benchmarks.overhead
	$(BIN)/python -m benchmarks.snapshots
	$(BIN)/python -m benchmarks.status
	$(BIN)/python -m benchmarks.dpo
	$(BIN)/python -m benchmarks.dpo_data

# torch goes first and alone, so that nothing else picks its version.
$(READY): setup.cfg
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet torch==2.13.0
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

clean:
	rm -rf .venv build dist *.egg-info .*_cache .hypothesis
