# Each target does its own set-up, inside .venv and .tools.
PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
LLAMA_CPP := $(CURDIR)/.tools/llama.cpp
CONDA := $(firstword $(shell command -v micromamba || command -v mamba || command -v conda || true))
NATIVE := pyproject.toml CMakeLists.txt $(wildcard cpu/* cuda/* kernels/*)
export PATH := $(BIN):$(PATH):$(LLAMA_CPP)/bin

.PHONY: demo test lint bench man llama-cpp

demo: .venv/base llama-cpp
	"$(BIN)/tensorroll" quantize HuggingFaceTB/SmolLM2-135M-Instruct --size 90MB -o smol.gguf
	@if command -v llama-completion >/dev/null; then \
	  llama-completion -m smol.gguf -no-cnv -p "The capital of France is" -n 16 2>/dev/null </dev/null; fi

test: .venv/dev llama-cpp
	"$(BIN)/pytest"

lint: .venv/dev
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/mypy"

bench: .venv/dev llama-cpp
	"$(BIN)/python" benchmarks/encoders.py
	"$(BIN)/python" benchmarks/whole_job.py

man: .venv/base
	"$(BIN)/python" man/generate.py

llama-cpp:
	@if command -v llama-completion >/dev/null; then :; \
	elif [ -n "$(CONDA)" ] && "$(CONDA)" create -y -q -p "$(LLAMA_CPP)" --override-channels -c conda-forge \
	  'llama.cpp=9222=cpu*' >/dev/null; then :; \
	else echo "llama.cpp is not on PATH and could not be installed from conda-forge: what needs it is skipped"; fi

.venv/base: $(NATIVE)
	[ -x "$(BIN)/pip" ] || $(PYTHON) -m venv .venv
	"$(BIN)/pip" install -q scikit-build-core nanobind cmake ninja
	"$(BIN)/pip" install -q --no-build-isolation -e .
	touch $@

.venv/dev: .venv/base
	"$(BIN)/pip" install -q --no-build-isolation -e '.[calibrate,dev]'
	touch $@
