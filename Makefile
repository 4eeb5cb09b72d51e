PYTHON ?= python3
BIN := .venv/bin
VLLM_VERSION ?= 0.36.0
VLLM := .venv-vllm-$(VLLM_VERSION)
OLD_TRL := .venv-trl-1.12
OLDEST := .venv-oldest
OLDEST_PYTHON ?= $(PYTHON)
PYTEST := $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder
CORE_TESTS := tests/engine/models tests/engine/kernels tests/engine/training/test_memory_planning.py \
	tests/generation/test_decoding.py tests/generation/test_sampling.py tests/alignment/test_offline.py

.PHONY: install dev benchmark benchmark-gpu demo docs test test-slow test-all test-long test-oldest test-gpu test-vllm lint

install: .venv/.installed
dev: .venv/.dev

.venv/.installed: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "rewardkit needs Python 3.11 or later: set PYTHON=")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	sh .ci/install-torch $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

.venv/.dev: .venv/.installed
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/rewardkit demo --output runs/demo --overwrite

docs: dev
	$(BIN)/mkdocs build --strict

test: dev
	$(PYTEST) -m "not slow"

test-slow: dev
	$(PYTEST) -m slow $(OPTIONS)

test-all: dev
	$(PYTEST)

test-long: dev
	$(BIN)/pytest -m hypothesis --hypothesis-profile long --numprocesses auto --maxprocesses 4

$(OLDEST)/.installed: .ci/oldest.txt | .venv/.dev
	$(BIN)/uv venv --quiet --clear --python $(OLDEST_PYTHON) $(OLDEST)
	$(BIN)/uv pip install --quiet --python $(OLDEST) --requirements .ci/oldest.txt
	touch $@

test-oldest: $(OLDEST)/.installed
	PYTHONPATH=$(CURDIR) $(OLDEST)/bin/python -m pytest --numprocesses 2 $(CORE_TESTS)

test-gpu: dev
	$(BIN)/python -m pytest tests/gpu $(OPTIONS)

benchmark-gpu: dev
	$(BIN)/python benchmarks/gpu $(OPTIONS)

$(VLLM)/.installed: pyproject.toml .ci/install-vllm-for-reading.py
	$(PYTHON) -m venv $(VLLM)
	sh .ci/install-torch $(VLLM)/bin/python
	$(VLLM)/bin/python .ci/install-vllm-for-reading.py $(VLLM_VERSION)
	touch $@

test-vllm: $(VLLM)/.installed
	VLLM_NO_USAGE_STATS=1 $(VLLM)/bin/pytest tests/vllm_contract

$(OLD_TRL)/.installed:
	$(PYTHON) -m venv $(OLD_TRL)
	sh .ci/install-torch $(OLD_TRL)/bin/python
	$(OLD_TRL)/bin/python -m pip install --quiet trl==1.12.0
	touch $@

benchmark: dev $(OLD_TRL)/.installed
	$(BIN)/python benchmarks/speed $(WORKLOADS)

lint: dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
