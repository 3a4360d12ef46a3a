# Each target does its own set-up, inside .venv and .tools.
PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
LLAMA_CPP := $(CURDIR)/.tools/llama.cpp
CONDA := $(firstword $(shell command -v micromamba || command -v mamba || command -v conda || true))
NATIVE := pyproject.toml CMakeLists.txt $(wildcard cpu/* cuda/* cudaq/*.py qsharp/*.* qsharp/src/* kernels/*)
BUILD_TOOLS := scikit-build-core nanobind cmake ninja setuptools wheel
# The build folder is kept, so that only what has changed is compiled again.
EDITABLE := --no-build-isolation --config-settings build-dir=.venv/build -e
GPU_PYTHON ?= 3.12
FUZZ_SECONDS ?= 60
WAYS ?= wheel sdist git
REPORT ?= gpu-report.md
export PATH := $(BIN):$(PATH):$(LLAMA_CPP)/bin

.PHONY: demo test lint bench fuzz sanitize man schemas check-install check-kernels llama-cpp converter vllm-source pycuda nvrtc simulators vllm-check gpu-kit gpu-check gpu-rehearsal

demo: .venv/base llama-cpp
	"$(BIN)/tensorroll" quantize HuggingFaceTB/SmolLM2-135M-Instruct --size 90MB -o smol.gguf
	@if command -v llama-completion >/dev/null; then \
	  llama-completion -m smol.gguf -no-cnv -p "The capital of France is" -n 16 2>/dev/null </dev/null; fi

# Threads that spin while they wait make torch several times slower when another process wants the same core.
test: .venv/dev llama-cpp converter vllm-source pycuda nvrtc simulators
	env -u PYTHONDONTWRITEBYTECODE OMP_WAIT_POLICY=passive "$(BIN)/pytest" --numprocesses auto --maxprocesses 4 --dist loadfile

lint: .venv/dev
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/mypy"
	"$(BIN)/lint-imports" --no-cache

bench: .venv/dev llama-cpp
	"$(BIN)/python" benchmarks/encoders.py
	"$(BIN)/python" benchmarks/whole_job.py
	"$(BIN)/python" benchmarks/gemm.py

# FUZZ names the targets to run, by default all. Inputs that fail are kept in build/fuzz.
fuzz: .venv/base
	@[ -d .tools/atheris/atheris ] || "$(BIN)/pip" install -q --no-deps --target .tools/atheris 'atheris==3.0.*'
	PYTHONPATH=.tools/atheris "$(BIN)/python" fuzz/run.py --seconds $(FUZZ_SECONDS) $(FUZZ)

# For GCC on Linux. Python is not built with the sanitizer, so its runtime is preloaded, and Python's leaks ignored.
sanitize: .venv/dev
	cmake -S . -B build/sanitize -G Ninja -DTENSORROLL_SANITIZE=ON -DPython_EXECUTABLE="$(BIN)/python"
	cmake --build build/sanitize
	cmake --install build/sanitize --prefix build/sanitize >/dev/null
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	  ASAN_OPTIONS=detect_leaks=0 "$(BIN)/python" fuzz/sanitized.py build/sanitize/tensorroll_cli -k 'not cuda' \
	  fuzz/test_native.py tests/formats/test_encoders.py tests/formats/test_codebook.py tests/formats/test_dense.py tests/formats/test_feedback.py tests/ir/test_gemm.py

# For a Debian host on x86-64. The first run builds vLLM, which takes about half an hour on two cores.
vllm-check: .venv/dev
	@[ -x .tools/vllm/python ] || $(PYTHON) scripts/build_vllm.py .tools/vllm --conda "$(CONDA)"
	"$(BIN)/python" benchmarks/vllm_check.py

gpu-kit: .venv/base
	"$(BIN)/python" benchmarks/sample.py
	"$(BIN)/python" scripts/gpu_kit.py --python $(GPU_PYTHON)

# It keeps apart from .venv, and sees the packages of $(PYTHON): torch for cuBLAS, and those that the kit leaves out.
gpu-check:
	$(PYTHON) scripts/gpu_check.py "$(REPORT)" $(GPU_FLAGS)

# For Linux. It gathers a kit of its own.
gpu-rehearsal: .venv/dev pycuda
	"$(BIN)/python" benchmarks/sample.py
	"$(BIN)/python" scripts/gpu_rehearsal.py

check-kernels: .venv/dev nvrtc
	EVERY_KERNEL=1 "$(BIN)/pytest" tests/backends/test_cuda_compile.py

man: .venv/base
	"$(BIN)/python" man/generate.py

schemas: .venv/base
	"$(BIN)/python" schemas/generate.py

check-install: .venv/base
	"$(BIN)/python" scripts/check_install.py $(WAYS)

llama-cpp:
	@if command -v llama-completion >/dev/null; then :; \
	elif [ -n "$(CONDA)" ] && "$(CONDA)" create -y -q -p "$(LLAMA_CPP)" --override-channels -c conda-forge \
	  'llama.cpp=9222=cpu*' >/dev/null; then :; \
	else echo "llama.cpp is not on PATH and could not be installed from conda-forge: what needs it is skipped"; fi

# llama.cpp's convert_hf_to_gguf.py, which the tests compare our files with.
converter: .venv/dev
	@cd benchmarks && "$(BIN)/python" -c 'import peer; peer.converter()' || \
	  echo "llama.cpp's converter could not be fetched: the comparison with it is skipped"

# vLLM's Python code, in which the tests load our folders. Nothing is built.
vllm-source: .venv/dev
	@[ -d .tools/vllm-source/vllm ] || "$(BIN)/python" scripts/fetch_vllm_source.py .tools/vllm-source || \
	  echo "vLLM has no wheel for this host: the tests that load folders in it are skipped"

# For the tests' stand-in. It stays out of .venv, where `auto` would probe it on every run. It is built in an
# environment of its own, so that .venv can be set up at the same time.
pycuda:
	@if [ -d .tools/pycuda/pycuda ]; then :; \
	elif command -v nvcc >/dev/null; then $(PYTHON) -m venv .tools/pycuda-build && \
	  .tools/pycuda-build/bin/python scripts/build_pycuda.py .tools/pycuda; \
	else echo "nvcc is not on PATH: the tests of the cuda back end are skipped"; fi

nvrtc: .venv/dev
	@[ -d .tools/nvrtc/nvidia ] || "$(BIN)/pip" install -q --no-deps --target .tools/nvrtc 'nvidia-cuda-nvrtc==13.0.*' || \
	  echo "NVRTC has no build for this host: the tests that compile kernels are skipped"

# Likewise apart, so that the tests see a host with them and one without. CUDA-Q's GPU libraries (2 GB) are left out.
simulators: .venv/dev
	@[ -d .tools/simulators/qdk ] || "$(BIN)/pip" install -q --no-deps --target .tools/simulators 'qdk==1.35.*'
	@[ -d .tools/simulators/cudaq ] || "$(BIN)/pip" install -q --no-deps --target .tools/simulators \
	  'cuda-quantum-cu13==0.16.*' || echo "CUDA-Q has no build for this host: its tests are skipped"

.venv/base: $(NATIVE)
	[ -x "$(BIN)/pip" ] || $(PYTHON) -m venv .venv
	"$(BIN)/pip" install -q $(BUILD_TOOLS)
	"$(BIN)/pip" install -q $(EDITABLE) .
	touch $@

.venv/dev: .venv/base
	"$(BIN)/pip" install -q --no-compile $(EDITABLE) '.[calibrate,cluster,serve,dev]'
	touch $@
