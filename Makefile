PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PEER_VENV := .venv-deepspeed
TORCH := torch==2.13.0
DEEPSPEED := deepspeed==0.20.3
NATIVE := $(shell find backends -type f \( -name '*.cpp' -o -name '*.cu' -o -name '*.h' \) | grep -v /build/)
PROJECTS := core/pyproject.toml $(wildcard backends/*/pyproject.toml backends/*/CMakeLists.txt)
RELEASED := core drop-in $(filter-out backends/sim,$(wildcard backends/*))
# One more than the cores of a small machine, because tests also wait.
WORKERS ?= 3
PYTEST := $(BIN)/pytest --numprocesses $(WORKERS) --dist loadfile --no-loadscope-reorder
CLIENTS ?= tests/clients
FRAMEWORKS := deepspeed-chat ms-swift llamafactory
SYCL := $(CURDIR)/.sycl/env
GPU_BACKEND ?= cuda
GPU_PYTHON_VERSION ?= 3.12
GPU_WHEELS := .gpu-wheels
GPU_SITE := $(CURDIR)/build/gpu
GPU_SECONDS ?= 560
REPORT ?= build/gpu-report.md
# The tests fork their ranks, so nothing that is imported before them may start the driver.
ON_GPU := DS_ACCELERATOR=$(GPU_BACKEND) PYTHONPATH="$(GPU_SITE)/anyzero:$(GPU_SITE)/tools" \
  PYTORCH_NVML_BASED_CUDA_CHECK=1 PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 $(PYTHON)

# The tests start thousands of processes, and each would compile the editable sources again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: test-gpu test-sycl bench-gpu gpu-report gpu-wheels gpu-install gpu-packages gpu-kernels
.PHONY: demo test test-slow test-install test-hub test-clients test-long test-peer test-hosts
.PHONY: lint lint-style lint-layout lint-types lint-imports lint-native
.PHONY: tools format docs bench bench-parallel dist clean

demo: $(VENV)/.product ## Train a small GPT at stage 3 on two ranks
	DS_ACCELERATOR=$${DS_ACCELERATOR:-cpu} OMP_NUM_THREADS=$${OMP_NUM_THREADS:-1} \
	  $(BIN)/torchrun --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 \
	  --local-addr 127.0.0.1 examples/demo.py

test: $(VENV)/.tools ## The tests that need no download, but for the slowest
	$(PYTEST) -m quick

test-slow: $(VENV)/.tools ## Backends, commands, examples, awkward models and the crash sweep
	$(PYTEST) -m slow

.PHONY: test-sweeps
test-sweeps: $(VENV)/.tools ## The whole of each search that the other tests sample
	$(BIN)/pytest --numprocesses $(WORKERS) -m sweep

test-install: $(VENV)/.tools ## Install in every supported way, into new environments
	$(BIN)/pytest --numprocesses $(WORKERS) -m install

test-hub: $(VENV)/.tools ## Fine-tune a pretrained model, which it downloads
	$(BIN)/pytest -m hub

test-clients: $(VENV)/.tools $(PEER_VENV)/.package ## Train through transformers, accelerate and Lightning
	$(BIN)/pytest -m clients $(CLIENTS)

.PHONY: test-trl
test-trl: $(VENV)/.tools ## Every comparison of TRL's trainers with DDP, which test-clients samples
	$(BIN)/pytest -m "clients or sweep" tests/clients/test_trl.py

# In one run, so that no core waits for the last test of each.
test-long: $(VENV)/.tools $(PEER_VENV)/.package ## The four above, with transformers the only client
	$(PYTEST) -m "slow or install or hub or clients" --durations 20 \
	  --ignore tests/clients/test_accelerate.py --ignore tests/clients/test_lightning.py

.PHONY: test-frameworks
test-frameworks: $(FRAMEWORKS:%=.venv-%/.ready) ## Each of FRAMEWORKS, by its own command
	$(BIN)/pytest -m frameworks -rs tests/clients/frameworks

test-peer: $(VENV)/.tools $(PEER_VENV)/.ready ## Compare with DeepSpeed itself, and import its checkpoints
	$(BIN)/pytest -m peer tests/checkpoint tests/parallel

test-hosts: $(VENV)/.tools ## Launch across network namespaces; needs root, ip and sshd
	$(BIN)/pytest -m hosts tests/launch tests/parallel/pipelines

# conda's compiler has a root of its own, which lacks some of the headers of Debian's Python.
test-sycl: $(VENV)/.tools $(SYCL)/.ready ## Build the SYCL kernels and run them on the CPU
	micromamba run --prefix "$(SYCL)" env LD_LIBRARY_PATH="$(SYCL)/lib" \
	  CXXFLAGS="-idirafter /usr/include" $(BIN)/pytest -m sycl tests/sycl

test-gpu: gpu-install ## On an NVIDIA GPU, with PYTHON's own torch; offline after gpu-wheels
	$(ON_GPU) -m pytest -m gpu --durations 5 tests/gpu

bench-gpu: gpu-install ## The same for the speed targets; takes ARGS=...
	$(ON_GPU) benchmarks/gpu.py $(ARGS)

gpu-report: ## Both, within ten minutes, into one REPORT, even if parts fail or hang
	$(ON_GPU) tests/gpu/report.py --report "$(REPORT)" --seconds $(GPU_SECONDS) $(ARGS)

gpu-wheels: $(GPU_WHEELS)/.ready ## Download what those three need, besides torch

tools: $(VENV)/.tools $(PEER_VENV)/.package ## Install all that CI needs

lint: lint-style lint-layout lint-types lint-imports lint-native

lint-style: $(VENV)/.requirements
	$(BIN)/ruff check .

lint-layout: $(VENV)/.requirements
	$(BIN)/ruff format --check .

lint-types: $(VENV)/.requirements
	$(BIN)/mypy

lint-imports: $(VENV)/.tools
	$(BIN)/lint-imports

lint-native: $(VENV)/.requirements
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)

format: $(VENV)/.tools
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(NATIVE)

docs: $(VENV)/.product ## Write the config reference and its JSON Schema again
	$(BIN)/python -m anyzero.config.documents docs

bench: $(VENV)/.tools ## Compare with DeepSpeed, FSDP2 and DDP; takes ARGS=...
	-$(MAKE) $(PEER_VENV)/.ready
	mkdir -p build
	$(BIN)/python benchmarks/compare.py --deepspeed-python $(PEER_VENV)/bin/python \
	  --chart build/benchmark.svg $(ARGS)

bench-parallel: $(VENV)/.tools ## Compare each kind of model parallelism with its peers; takes ARGS=...
	-$(MAKE) $(PEER_VENV)/.ready
	set -e; for mode in tp sp ep pp; do \
	  $(BIN)/python benchmarks/parallel.py $$mode --deepspeed-python $(PEER_VENV)/bin/python $(ARGS); \
	done

dist: $(VENV)/.tools ## Wheels and sdists, in dist/
	rm -rf dist
	set -e; for project in $(RELEASED); do \
	  $(BIN)/python -m build --no-isolation --outdir dist $$project; \
	done

clean:
	rm -rf $(VENV) $(PEER_VENV) $(FRAMEWORKS:%=.venv-%) $(GPU_WHEELS) .sycl build dist

# torch goes first and pinned, so that nothing else chooses its version.
$(VENV)/.torch:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet $(TORCH)
	touch $@

$(VENV)/.product: $(VENV)/.torch $(PROJECTS) $(NATIVE)
	$(BIN)/pip install --quiet --editable core --editable backends/cpu
	touch $@

$(VENV)/.requirements: $(VENV)/.product requirements-dev.txt
	$(BIN)/pip install --quiet --requirement requirements-dev.txt
	touch $@

$(VENV)/.tools: $(VENV)/.requirements
	$(BIN)/pip install --quiet --no-build-isolation --no-deps --editable backends/sim
	ANYZERO_SKIP_GPU_KERNELS=1 $(BIN)/pip install --quiet --no-build-isolation --no-deps \
	  --editable backends/cuda --editable backends/xpu
	$(BIN)/pip install --quiet --no-deps --editable backends/hpu --editable backends/npu \
	  --editable backends/mps
	touch $@

# The clients' tests need DeepSpeed to be installed, and never run it.
$(PEER_VENV)/.package:
	$(PYTHON) -m venv $(PEER_VENV)
	DS_ACCELERATOR=cpu $(PEER_VENV)/bin/pip install --quiet --no-deps $(DEEPSPEED)
	touch $@

$(PEER_VENV)/.ready: $(PEER_VENV)/.package
	$(PEER_VENV)/bin/pip install --quiet $(TORCH)
	$(PEER_VENV)/bin/pip install --quiet $(DEEPSPEED) ninja rich $(shell grep ^transformers== requirements-dev.txt)
	touch $@

$(FRAMEWORKS:%=.venv-%/.ready): .venv-%/.ready: tests/clients/frameworks/%.txt | $(VENV)/.tools
	$(BIN)/python -m tests.clients.frameworks.environments $*

$(SYCL)/.ready:
	micromamba create --yes --quiet --prefix "$(SYCL)" --channel conda-forge \
	  dpcpp_linux-64=2025.3.2 intel-opencl-rt
	touch $@

$(GPU_WHEELS)/.ready: tests/gpu/requirements.txt
	rm -rf $(GPU_WHEELS)
	$(PYTHON) -m pip download --quiet --dest $(GPU_WHEELS) --only-binary :all: \
	  --python-version $(GPU_PYTHON_VERSION) --requirement tests/gpu/requirements.txt
	touch $@

gpu-install: gpu-packages
	$(MAKE) --no-print-directory gpu-kernels

# Into folders of its own, because a GPU machine's environment is seldom ours to change. Wheels that
# were copied here are used whatever their dates, since there may be no network.
gpu-packages:
	test -e $(GPU_WHEELS)/.ready || $(MAKE) gpu-wheels
	rm -rf "$(GPU_SITE)"
	$(PYTHON) -m pip install --quiet --no-index --no-deps --target "$(GPU_SITE)/tools" $(GPU_WHEELS)/*.whl
	ANYZERO_SKIP_GPU_KERNELS=1 $(ON_GPU) -m pip install --quiet --no-index --no-deps \
	  --no-build-isolation --target "$(GPU_SITE)/anyzero" ./core ./backends/cpu ./backends/cuda

gpu-kernels:
	CUDAARCHS=$${CUDAARCHS:-native} $(ON_GPU) -m anyzero build cuda
