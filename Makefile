PYTHON ?= python3
BIN ?= .venv/bin
PROMPT ?= What is a bonsai?
RANDOM_27B := .models/random-27B-PQ2_0.gguf
INSTALL := $(BIN)/pip install -q --disable-pip-version-check
# Through the environment, so that the shell never parses them.
override PROMPT := $(value PROMPT)
export PROMPT MODEL

.PHONY: setup run test test-windows test-plugins test-gpu test-trained sanitize bench bench-jobs lint kernels wheel oracle oracle-drafts oracle-logits demo

setup: .venv/developing

# What a run needs. With a driver that includes NVRTC, which compiles this card's kernels at the first run.
.venv/installed: pyproject.toml
	@echo "Installing into .venv." >&2
	@$(PYTHON) -m venv .venv
	@$(INSTALL) -e ".$(if $(shell command -v nvidia-smi),[nvrtc])" >&2
	@touch $@

.venv/developing: .venv/installed
	@$(INSTALL) -e ".[dev]" >&2
	@touch $@

# Compiles those that are missing or stale, for all cards, and prints their registers and spills.
kernels: setup
	@$(BIN)/python -m bonsai_run.gpu.build

run: .venv/installed
	@$(BIN)/python -m bonsai_run -m "$${MODEL:-demo}" -p "$$PROMPT"

test: setup
	@$(MAKE) -s kernels > /dev/null
	$(BIN)/python -m pytest -n auto --maxprocesses 6 $(PYTEST_FLAGS)

test-windows: setup
	.ci/windows $(PYTEST_FLAGS)

test-plugins: setup .models/trained.gguf
	$(INSTALL) -e ".[plugins]" "lm-eval[hf]"
	$(BIN)/python -m pytest tests/plugins/hosts.py $(PYTEST_FLAGS)

test-gpu: setup
	BONSAI_REQUIRE_GPU=1 $(BIN)/python -m pytest -m gpu $(PYTEST_FLAGS)

test-trained: setup .models/trained.gguf .models/trained-rotated.gguf
	BONSAI_REQUIRE_GPU=1 $(BIN)/python -m pytest -s tests/gpu/trained.py $(PYTEST_FLAGS)

.venv/trained: | setup
	$(INSTALL) safetensors torch transformers
	@touch $@

.models/trained-levels.npz: | .venv/trained
	$(BIN)/python -m tests.tools.trained_model levels

.models/trained.gguf: .models/trained-levels.npz tests/tools/trained_model.py | .venv/trained
	$(BIN)/python -m tests.tools.trained_model plain

.models/trained-rotated.gguf: .models/trained-levels.npz tests/tools/trained_model.py | .venv/trained
	$(BIN)/python -m tests.tools.trained_model rotated

sanitize: setup
	BONSAI_REQUIRE_GPU=1 compute-sanitizer --error-exitcode 1 $(BIN)/python -m pytest tests/gpu/test_memory.py

bench: .venv/installed $(if $(MODEL),,$(RANDOM_27B))
	@test -n "$$MODEL" || echo "The weights are random, in the 27B's shape. MODEL=file.gguf measures a real file." >&2
	@$(BIN)/python -m bonsai_run bench -m "$${MODEL:-$(RANDOM_27B)}" -p 0 -n 128

bench-jobs: setup $(if $(MODEL),,$(RANDOM_27B))
	@$(BIN)/python -m tests.tools.bench_jobs "$${MODEL:-$(RANDOM_27B)}"

$(RANDOM_27B): | .venv/installed
	@echo "Writing a 7.2 GB model to $@." >&2
	@mkdir -p $(@D)
	@$(BIN)/python -m bonsai_run synth $@ --shape 27B --pack PQ2_0

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror cuda/*.cu cuda/*/*

wheel: setup
	BONSAI_TARGETS=all $(BIN)/pip wheel -q --disable-pip-version-check --no-deps -w dist .

oracle: setup
	$(INSTALL) llama-cpp-python==0.3.38
	$(BIN)/python -m tests.tools.oracle
	$(BIN)/python -m tests.tools.oracle_adapters
	$(BIN)/python -m tests.tools.oracle_tokens

# LLAMA_CPP is the vendor/llama.cpp folder of llama-cpp-python 0.3.38's sources, for its headers.
oracle-drafts: setup
	$(INSTALL) llama-cpp-python==0.3.38
	$(BIN)/python -m tests.tools.oracle_drafts $(LLAMA_CPP)

# Needs llama-perplexity on the PATH.
oracle-logits: setup
	$(BIN)/python -m tests.tools.oracle_logits

demo: setup
	$(INSTALL) torch
	$(BIN)/python -m tests.tools.train_demo
