PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready
PEER ?= .venv-deepspeed
TRL ?= .venv-trl
TEMPLATES ?= .venv-templates
FLOORS ?= .venv-floors
# Other builds of torch bring gigabytes of CUDA. With FLOOR_TORCH=torch, it is at its floor like the rest.
FLOOR_TORCH ?= torch==2.13.0
FLOOR_TESTS := $(addprefix tests/,config/test_config.py data/read data/text/test_tokenizers.py report/test_reporter.py \
	models/hf/test_hub.py models/hf/test_stored_names.py models/test_isolation.py models/hf/test_round_trip.py \
	test_private_names.py cli/test_train.py)
DEVELOPER := $(VENV)/.developer
CUDA_MAJOR := import torch; print(torch.version.cuda.split(".")[0] if torch.cuda.is_available() else "")
NVRTC_EXTRA := import torch; print("" if torch.version.cuda else ",nvrtc")

.PHONY: run docs test test-layouts test-families test-faults test-plugins test-templates test-trl test-simulated-gpu test-real-weights test-floors test-gpu lint bench bench-bitwise bench-gpu bench-kernels bench-memory bench-plan bench-qlora

run: $(READY)
	$(BIN)/shardtrain +recipe=gpt2 trainer.offload=cpu $(ARGS)
	@echo "To get the shardtrain command on your PATH, run: . $(BIN)/activate"

test: $(DEVELOPER)
	$(BIN)/pytest -q -n auto --maxprocesses 4 --dist worksteal $(ARGS)

test-layouts: $(DEVELOPER)
	$(BIN)/pytest -q -m layouts $(ARGS)

test-families: $(DEVELOPER)
	$(BIN)/python tests/models/families/sweep.py $(ARGS)
	$(if $(ARGS),,$(BIN)/pytest -q -m families)

test-faults: $(DEVELOPER)
	$(BIN)/pytest -q -m faults $(ARGS)

test-simulated-gpu: $(DEVELOPER)
	$(BIN)/pytest -q -m "" tests/simulated_gpu tests/ops/test_cuda.py $(ARGS)

test-plugins: $(DEVELOPER)
	$(BIN)/pytest -q -m plugins $(ARGS)

test-templates: $(DEVELOPER) $(TEMPLATES)/.trl
	TRL_FILES=$(abspath $(TEMPLATES)) $(BIN)/pytest -q -m templates $(ARGS)

test-trl: $(DEVELOPER) $(TRL)/.trl
	TRL_PYTHON=$(abspath $(TRL))/bin/python $(BIN)/pytest -q -m trl $(ARGS)

test-real-weights: $(DEVELOPER)
	$(BIN)/pytest -q -m real_weights $(ARGS)

test-floors: $(FLOORS)/.floors
	$(FLOORS)/bin/pytest -q $(or $(ARGS),$(FLOOR_TESTS))

test-gpu: $(DEVELOPER)
	$(BIN)/pytest -q -rs -m gpu $(ARGS)

docs: $(READY)
	$(BIN)/python docs/generate_keys.py

lint: $(DEVELOPER)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(READY) $(PEER)/.deepspeed $(TRL)/.trl
	$(BIN)/python benchmarks/peers/compare.py --deepspeed-python $(abspath $(PEER))/bin/python \
		--trl-python $(abspath $(TRL))/bin/python $(ARGS)

bench-bitwise: $(READY)
	$(BIN)/python benchmarks/bitwise.py $(ARGS)

bench-gpu: $(DEVELOPER)
	$(BIN)/python benchmarks/peers/on_gpu.py $(ARGS)

bench-kernels: $(PEER)/.deepspeed
	PATH="$(abspath $(PEER))/bin:$$PATH" python benchmarks/kernels.py $(ARGS)

bench-memory: $(READY)
	$(BIN)/python benchmarks/memory.py $(ARGS)

bench-qlora: $(READY) $(TRL)/.trl
	$(BIN)/python benchmarks/peers/qlora.py --trl-python $(abspath $(TRL))/bin/python $(ARGS)

bench-plan: $(READY)
	$(BIN)/python benchmarks/planner.py $(ARGS)

# torch comes first: it decides which CuPy fits.
$(READY): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q torch==2.13.0
	cuda=$$($(BIN)/python -W ignore -c '$(CUDA_MAJOR)'); $(BIN)/pip install -q -e ".$${cuda:+[cuda$$cuda]}"
	touch $@

$(DEVELOPER): $(READY)
	nvrtc=$$($(BIN)/python -W ignore -c '$(NVRTC_EXTRA)'); $(BIN)/pip install -q -e ".[test,lint$$nvrtc]"
	touch $@

# torch is held at its floor only if FLOOR_TORCH names no version.
$(FLOORS)/.floors: pyproject.toml tests/floors.py
	$(PYTHON) -m venv $(FLOORS)
	$(PYTHON) tests/floors.py > $@.txt
	$(if $(findstring =,$(FLOOR_TORCH)),sed -i.all /^torch==/d $@.txt)
	$(FLOORS)/bin/pip install -q -c $@.txt "$(FLOOR_TORCH)"
	$(FLOORS)/bin/pip install -q -c $@.txt -e ".[test]"
	touch $@

# DeepSpeed stays out of our own venv. shardtrain goes in beside it, to be measured in the same process.
$(PEER)/.deepspeed: pyproject.toml
	$(MAKE) VENV=$(PEER) $(PEER)/.ready
	$(PEER)/bin/pip install -q deepspeed==0.20.3 ninja
	touch $@

$(TRL)/.trl:
	$(PYTHON) -m venv $(TRL)
	$(TRL)/bin/pip install -q torch==2.13.0
	$(TRL)/bin/pip install -q "trl==1.20.*" peft bitsandbytes
	touch $@

# Only the chat templates in the package are needed, and none of its dependencies.
$(TEMPLATES)/.trl: | $(READY)
	$(BIN)/pip install -q --no-deps --upgrade --target $(TEMPLATES) "trl==1.20.*"
	touch $@
