PYTHON ?= python3
NEWEST_PYTHON ?= python3.14
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder --ignore tests/tools --ignore tests/agents
CSRC := python/freetoken/kernels/csrc
SOURCES := pyproject.toml constraints.txt $(shell find $(CSRC) -type f)

.PHONY: serve test test-newest test-gpu test-gpu-formats test-arm test-tools test-agents lint sanitize installs container install

serve: $(VENV)/installed  ## make serve ARGS="MODEL --port 9000"
	@exec $(BIN)/freetoken serve $(ARGS)

test: install
	$(PYTEST) --ignore tests/kernels/cuda -m "not overlapped" $(ARGS)

test-newest:  ## the same tests on the newest supported Python, in an environment of its own
	$(MAKE) test PYTHON=$(NEWEST_PYTHON) VENV=$(VENV)/newest

test-gpu: install  ## the Triton back end's tests, and the engine's with steps overlapped; none needs a GPU
	$(PYTEST) --ignore tests/kernels/cuda -m overlapped $(ARGS)
	$(PYTEST) tests/kernels/cuda -m "not each_format_in_engine" $(ARGS)

test-gpu-formats: install  ## speculation is exact on the Triton back end in every format of weights
	$(BIN)/pytest --numprocesses 2 tests/kernels/cuda/test_engine.py -m each_format_in_engine $(ARGS)

test-tools: install  ## the readers, on files that llama.cpp and the quantizers write; see docs/contributing.md
	$(BIN)/pip install --no-deps --no-build-isolation --upgrade --target $(VENV)/tools -r tests/tools/requirements.txt
	PYTHONPATH=$(abspath $(VENV))/tools $(BIN)/pytest tests/tools $(ARGS)

AGENTS := @anthropic-ai/claude-code@2.1.358 @openai/codex@0.177.4 opencode-ai@1.19.5
test-agents: install  ## Claude Code, Codex and opencode each finish a task with a scripted model; see docs/agents.md
	npm install --prefix $(VENV)/agents --no-save --no-package-lock --no-audit --no-fund $(AGENTS)
	PATH="$(abspath $(VENV))/agents/node_modules/.bin:$$PATH" $(BIN)/pytest --capture=no tests/agents $(ARGS)

ARM_CXX := aarch64-linux-gnu-g++ -std=c++20 -O2 -ffp-contract=off -Wall -Wextra -I$(CSRC)
test-arm:  ## the quantized matmul on an emulated Arm processor, with the dot-product instructions and without
	mkdir -p $(VENV)/arm
	$(ARM_CXX) -DISA=portable -c $(CSRC)/simd/isa_table.cpp -o $(VENV)/arm/portable.o
	$(ARM_CXX) -DISA=neon_dot -march=armv8.2-a+dotprod -c $(CSRC)/simd/isa_table.cpp -o $(VENV)/arm/neon_dot.o
	$(ARM_CXX) -static -pthread tests/kernels/emulated/quantized_matmul.cpp $(VENV)/arm/*.o \
	  $(addprefix $(CSRC)/,isa.cpp matmul.cpp pack.cpp pointwise.cpp sampling.cpp thread_pool.cpp) -o $(VENV)/arm/check
	test "$$(qemu-aarch64 -cpu neoverse-n1 $(VENV)/arm/check | xargs)" = "neon_dot portable"
	test "$$(qemu-aarch64 -cpu cortex-a72 $(VENV)/arm/check)" = portable

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo --no-cache

sanitize: install  ## the kernels' tests under AddressSanitizer
	$(BIN)/pip install --quiet --no-deps --upgrade --target $(VENV)/sanitized -Cinstall.strip=false \
	  -Ccmake.define.CMAKE_CXX_FLAGS="-fsanitize=address -fno-omit-frame-pointer" .
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	  ASAN_OPTIONS=detect_leaks=0 $(BIN)/pytest -p tests.support.sanitized --capture=sys \
	  tests/kernels --ignore tests/kernels/cuda tests/models/test_families.py tests/models/test_rope.py \
	  -k "not reference and not foreign"

installs: install  ## from an sdist, a wheel and git, each as far as a chat reply
	$(BIN)/pytest tests/installs.py

container:  ## the CPU image, with buildah, as far as a chat reply
	docker/try.sh $(ARGS)

# Asking pip for ".[dev]" would compile the extension again, so the test tools are installed by name. Their list waits
# in this file until a target needs them. It has the run-time dependencies too, so that pip keeps within their ranges.
PENDING := $(VENV)/pending-requirements.txt
LIST_REQUIREMENTS := import sys, tomllib; project = tomllib.load(sys.stdin.buffer)["project"]; \
  print(*project["dependencies"], *project["optional-dependencies"]["dev"], sep="\n")

install: $(VENV)/installed  ## what serving needs, and the test tools
	@if [ -e $(PENDING) ]; then $(BIN)/pip install --constraint constraints.txt -r $(PENDING) && rm $(PENDING); fi

$(VENV)/installed: $(SOURCES)
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --constraint constraints.txt --editable .
	@$(BIN)/python -c '$(LIST_REQUIREMENTS)' <pyproject.toml >$(PENDING)
	touch $@
