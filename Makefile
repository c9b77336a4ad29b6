MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PYTHON ?= python3
VENV ?= .venv
# More than there are cores: the fault tests spend most of their time waiting for leases.
JOBS ?= 4
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
CLIENTS ?= build/clients
DEPLOY_TOOLS ?= build/deploy-tools
REFERENCE ?= build/sentence-transformers
FASTER_WHISPER ?= build/faster-whisper
GPU_PYTHON ?= 3.12
TORCH_NPU ?= 2.13.0
KERNELS := $(shell find services/worker/csrc -type f)
QUICK_TESTS := tests/test_*.py tests/shared tests/scheduler tests/grammar tests/stanchion/bench \
	tests/stanchion/arguments \
	$(addprefix tests/gateway/,audio conversations dialects dispatch http keys pipeline protocols text) \
	$(addprefix tests/worker/,backends/cpu cache checkpoint constraints engine models weights)

# Debian puts nats-server there.
export PATH := $(PATH):/usr/sbin

.PHONY: run bench test test-clients test-deploy test-hosts lint docs format servers sanitize chaos bulk pin
.PHONY: test-quick test-slow bench-embeddings bench-precision bench-speech
.PHONY: test-images test-gpu test-npu gpu-wheels check-npu-schemas

run: $(INSTALLED) ## Serve MODEL; further flags go in ARGS
	@$(BIN)/stanchion serve "$(MODEL)" $(ARGS)

bench: $(INSTALLED) ## Measure the server that `make run` started; other URLs and flags go in ARGS
	@$(BIN)/stanchion bench $(ARGS)

test: lint servers ## Everything that CI runs
	$(BIN)/pytest --numprocesses $(JOBS) --dist loadfile -m "not slow" $(ARGS)

test-quick: $(INSTALLED) servers ## Each part on its own, in about five minutes
	$(BIN)/pytest --numprocesses 2 --dist loadfile -m "not slow" $(QUICK_TESTS) $(ARGS)

test-slow: $(INSTALLED) ## Fuzzing, the schema test suite and the other tests that take minutes
	$(BIN)/pytest --numprocesses 2 -m slow --dist loadfile $(ARGS)

test-clients: $(INSTALLED) $(CLIENTS)/.installed ## Real client libraries against a real server
	$(BIN)/python -m tests.clients.run $(CLIENTS)/bin/python $(ARGS)

test-deploy: $(INSTALLED) servers ## The chart, Compose, alerts and page, without containers
	scripts/install-deploy-tools.sh $(abspath $(DEPLOY_TOOLS))
	$(BIN)/pip install --quiet --requirement tests/deploy/requirements.txt
	PATH="$(abspath $(DEPLOY_TOOLS))/bin:$$PATH" $(BIN)/pytest tests/deploy \
		--ignore tests/deploy/images $(ARGS)

test-images: $(INSTALLED) servers ## Build HEAD's images with buildah and run them; ARGS picks of cpu, cuda, npu
	nice $(BIN)/pytest --confcutdir tests/deploy/images --timeout 3600 \
		$(patsubst %,tests/deploy/images/test_%.py,$(or $(ARGS),cpu cuda npu))

test-hosts: $(INSTALLED) ## A group of ranks across two network namespaces; needs iproute2
	$(BIN)/python -c 'from tests.checkpoints import smollm2_folder; smollm2_folder()'
	HF_HUB_OFFLINE=1 unshare --map-root-user --net $(BIN)/pytest tests/namespaces $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --num-workers 2
	$(BIN)/lint-imports

docs: $(INSTALLED) ## Write the page that comes from a table in the source
	$(BIN)/python scripts/write_vllm_flags.py > docs/vllm-flags.md

format: $(INSTALLED)
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

sanitize: $(INSTALLED) ## The kernels' tests under AddressSanitizer
	services/worker/csrc/sanitize.sh $(abspath $(BIN)/python)

chaos: $(INSTALLED) servers ## Text, adapters, images and speech through random faults, on loopback
	$(BIN)/python -m soaks.chaos $(ARGS)

bulk: $(INSTALLED) servers ## A 50,000-line batch through kills, then 1,000 prompts with shared prefixes
	$(BIN)/python -m soaks.long_batch
	$(BIN)/python -m benchmarks.shared_prompts

bench-embeddings: $(INSTALLED) $(REFERENCE)/.installed ## Encoders against sentence-transformers
	PYTHONPATH=$(REFERENCE) $(BIN)/python -m benchmarks.embeddings $(ARGS)

bench-speech: $(INSTALLED) servers $(FASTER_WHISPER)/.installed ## Whisper against faster-whisper and transformers
	PYTHONPATH=$(FASTER_WHISPER) $(BIN)/python -m benchmarks.speech $(ARGS)

bench-precision: $(INSTALLED) ## The cpu backend's distance from float32, against that of bfloat16
	$(BIN)/python -m benchmarks.precision --references build/precision $(ARGS)

test-gpu: ## On a GPU, with PYTHON's own torch and no network: correctness, sanitizer and speed
	scripts/test-gpu.sh $(PYTHON) $(ARGS)

test-npu: ## On an Ascend card, with PYTHON's own torch-npu and no network: correctness and speed
	scripts/test-npu.sh $(PYTHON) $(ARGS)

gpu-wheels: ## Fetch what `make test-gpu` needs beyond torch, transformers and pytest
	$(PYTHON) -m pip download --quiet --no-deps --only-binary :all: --dest build/gpu-wheels \
		--python-version $(GPU_PYTHON) --platform manylinux_2_28_x86_64 \
		--platform manylinux2014_x86_64 --constraint constraints.txt \
		msgspec pydantic pydantic-core pydantic-settings annotated-types python-dotenv \
		typing-extensions typing-inspection

check-npu-schemas: $(INSTALLED) ## Compare our calls with a torch-npu wheel, which is not installed
	$(BIN)/pip download --quiet --no-deps --dest build/torch-npu/$(TORCH_NPU) torch-npu==$(TORCH_NPU)
	$(BIN)/python -m tests.worker.backends.accelerators.npu_schemas build/torch-npu/$(TORCH_NPU)/*.whl

servers:
	@scripts/install-servers.sh

pin: ## Move the development environment to the newest versions that pyproject.toml allows
	rm -rf build/pin && $(PYTHON) -m venv build/pin
	build/pin/bin/python scripts/pin_torch.py > build/pin/torch.txt
	build/pin/bin/pip install --quiet --constraint build/pin/torch.txt ".[dev]"
	{ grep '^#' constraints.txt; build/pin/bin/pip freeze --exclude stanchion | sed 's/+cpu$$//'; } \
		> build/pin/constraints.txt
	mv build/pin/constraints.txt constraints.txt

$(CLIENTS)/.installed: tests/clients/requirements.txt
	$(PYTHON) -m venv $(CLIENTS)
	$(CLIENTS)/bin/pip install --requirement $<
	@touch $@

# Beside the environment and without dependencies, so that both sides use the same torch.
$(REFERENCE)/.installed: benchmarks/sentence-transformers.txt
$(FASTER_WHISPER)/.installed: benchmarks/faster-whisper.txt
$(REFERENCE)/.installed $(FASTER_WHISPER)/.installed: | $(INSTALLED)
	$(BIN)/pip install --no-deps --upgrade --target $(@D) --requirement $<
	@touch $@

$(INSTALLED): pyproject.toml constraints.txt $(KERNELS)
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or newer is needed; name it with PYTHON=...")'
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --no-compile --constraint constraints.txt --editable ".[dev]"
	@# pip would do this on one core. Like pip, it passes over files that are meant for another Python.
	@$(BIN)/python -m compileall -qq -j 0 -x /site-packages/.*/tests/ $(VENV)/lib \
		stanchion shared services || true
	@touch $@
