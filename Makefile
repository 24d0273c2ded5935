# ARGS goes to the command that a target runs: make up ARGS="--nodes 2". PYTHON chooses the interpreter.
BIN := .venv/bin
# By file, since the tests in one share a cluster. They often wait, so three keep two cores busy.
JOBS ?= 3
SIDE_BY_SIDE = --numprocesses $(JOBS) --dist loadfile --no-loadscope-reorder
PREFIX ?= /usr/local

.PHONY: help up install test test-all test-quick test-engines test-gpu test-gpu-node chaos lint docs lock bench env env-dev

help:
	@echo 'make up             start a cluster on this machine and serve a model'
	@echo 'make install        as root: put llmgw in /usr/local, or in PREFIX'
	@echo 'make test           run the tests, but for the long variants and the real vLLM and SGLang'
	@echo 'make test-engines   run the real vLLM and SGLang on the CPU; ENGINE=vllm picks one'
	@echo 'make test-all       run every test'
	@echo 'make test-quick     leave out those that need Temporal, llama.cpp or a download'
	@echo 'make test-gpu       on a GPU machine: install every engine and serve with it'
	@echo 'make test-gpu-node  on a GPU machine with no network: check the node against its GPUs'
	@echo 'make chaos          as root: break a test cluster 200 times, and check that it holds'
	@echo 'make lint           check style, types and the direction of imports'
	@echo 'make docs           write the generated pages of the manual'
	@echo 'make lock           bring requirements.lock in line with pyproject.toml'
	@echo 'make bench          run the benchmarks'

# With no shell left between make and llmgw, make waits until llmgw has stopped all that it started.
up: env
	@exec $(BIN)/llmgw up $(ARGS)

install: export PREFIX := $(PREFIX)
install:
	@sh scripts/install.sh

test: env-dev
	$(BIN)/python -m pytest $(SIDE_BY_SIDE) -m "not (long or vllm or sglang)" $(ARGS)

test-all: env-dev
	$(BIN)/python -m pytest $(SIDE_BY_SIDE) $(ARGS)

test-quick: env-dev
	$(BIN)/python -m pytest $(SIDE_BY_SIDE) -m "not real" $(ARGS)

# These never wait, so there are only as many at a time as two cores can take.
test-engines: JOBS = 2
test-engines: env-dev
	$(BIN)/python -m pytest $(SIDE_BY_SIDE) -m "($(or $(ENGINE),vllm or sglang)) and not long" $(ARGS)

# Its files are named gpu_*.py, so that no other run collects them.
test-gpu: env-dev
	$(BIN)/python -m pytest -o python_files='gpu_*.py' --timeout 10800 tests/gpu $(ARGS)

# It needs no .venv, which a machine with no network could not make.
test-gpu-node:
	$(or $(PYTHON),python3) -m tests.gpu.node $(ARGS)

chaos: env-dev
	@exec $(BIN)/python -m tests.chaos $(ARGS)

lint: env-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict
	$(BIN)/lint-imports

docs: env-dev
	$(BIN)/python scripts/make_docs.py

bench: env-dev
	$(BIN)/python benchmarks/run.py $(ARGS)

lock:
	@sh scripts/environment.sh lock $(ARGS)

env:
	@sh scripts/environment.sh run

env-dev:
	@sh scripts/environment.sh dev
