PYTHON ?= python3
VENV ?= .venv
CONSTRAINTS ?= constraints.txt
CPU_CONSTRAINTS := $(patsubst constraints.txt,constraints-cpu.txt,$(CONSTRAINTS))
BIN := $(VENV)/bin
READY := $(VENV)/.ready-$(shell cat $(CONSTRAINTS) pyproject.toml | cksum | cut -d' ' -f1)
FIVE := lora-transposed-linear zero1-checkpoint clone-before-move int8-backward optimizer-reload
# A file's tests share fixtures that each run many workloads, so a file stays on one worker.
TEST := -m pytest -n 2 --dist loadfile --no-loadscope-reorder
EMULATED := --memleak-gpu h100 --memleak-gpus 2
OUTSIDE := $(TEST) -m "not cuda and not emulator and not slow"
INSIDE := $(TEST) -m "(cuda or emulator) and not slow" $(EMULATED)
# The tests start hundreds of processes, and each would compile pytest's plugins again.
unexport PYTHONDONTWRITEBYTECODE
OR_NONE_SELECTED := $(if $(ARGS),|| [ $$? = 5 ])
CAN_EMULATE := $(BIN)/memleak emulate --gpu h100 true
# Python:torch, as CPU builds, at the ends of the supported range of Python.
MATRIX ?= 3.10:2.6.0 3.13:2.14.1 3.14:2.10.0
# The oldest, two with different faults in their pinned-memory counters, and the newest.
EMULATOR_MATRIX ?= 2.6.0 2.9.1 2.11.0 2.16.0

.PHONY: run test test-unit test-slow slow-cpu slow-gpu lint docs gate baseline
.PHONY: bench bench-rivals bench-bugs fidelity upstream libraries matrix emulator-matrix test-gpu test-action

run: $(READY)  ## Catch the five upstream faults and clear their fixes
	@if $(BIN)/python -c "import sys, torch; sys.exit(not torch.cuda.is_available())"; then \
		echo "Running on this machine's GPU."; \
	elif $(CAN_EMULATE); then \
		echo "This machine has no GPU. Running on an emulated H100."; gpu="--gpu h100"; \
	else \
		echo "This machine has no GPU and cannot emulate one. Running on cpu and sim."; \
	fi; \
	$(BIN)/memleak run $$gpu $(FIVE) --json reports/run.json --html reports/run.html

# A process is on the emulator from its start or not at all, so the tests run in two halves.
test: $(READY)  ## Run the tests
	$(BIN)/python $(OUTSIDE) $(ARGS) $(OR_NONE_SELECTED)
	$(BIN)/python $(INSIDE) $(ARGS) $(OR_NONE_SELECTED)

test-unit: $(READY)  ## Run the tests that start no process
	$(BIN)/python -m pytest tests/unit $(ARGS)

test-slow: slow-cpu slow-gpu  ## Run the slow tests: the corpus, on the CPU and on the emulator, and a few more

# The longest file is among the unit tests. Started last, it would leave a core idle.
slow-cpu: $(READY)
	$(BIN)/python $(TEST) -m "slow and not cuda and not emulator" tests/unit tests/integration $(ARGS)

slow-gpu: $(READY)
	$(BIN)/python -m pytest -m "slow and (cuda or emulator)" $(EMULATED) $(ARGS)

lint: $(READY)  ## Run ruff on everything, and mypy and the import contracts on the source
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

docs: $(READY)  ## Build the manual in site/, and check its links
	$(BIN)/mkdocs build

gate: $(READY)  ## Compare the built-ins with reports/baseline.json
	$(BIN)/memleak gate --markdown reports/gate.md
	$(BIN)/memleak gate --gpu h100 --markdown reports/gate-h100.md

baseline: $(READY)  ## Record reports/baseline.json again
	$(BIN)/memleak gate --update
	$(BIN)/memleak gate --gpu h100 --update

bench: $(READY)  ## Measure the speed targets
	$(BIN)/pytest benchmarks -s --benchmark-json reports/bench.json $(ARGS)

bench-rivals: $(READY)  ## Score other leak detectors on the corpus
	CONSTRAINTS=$(CPU_CONSTRAINTS) $(BIN)/python benchmarks/rivals/compare.py

bench-bugs: $(READY)  ## Score memleak and other leak detectors on real bugs in released libraries
	CONSTRAINTS=$(CPU_CONSTRAINTS) $(BIN)/python benchmarks/bugs/score.py $(ARGS)

fidelity: $(READY)  ## Compare the emulator with peaks from real cards, and write docs/scoreboard.md
	$(BIN)/python upstream/fidelity.py $(ARGS)

upstream: $(READY)  ## Reproduce the faults in the released libraries, on the CPU and on an emulated card
	$(BIN)/python upstream/reproduce.py $(ARGS)
	$(BIN)/python upstream/reproduce.py --gpu a100-40gb $(ARGS)

libraries: $(READY)  ## Run each library's example on an emulated card, as it is and with a planted leak
	$(BIN)/python upstream/libraries.py $(ARGS)

test-action: $(READY)  ## Run the composite action's steps in a new environment, which downloads torch's wheel
	$(BIN)/python -m pytest -s action $(ARGS)

matrix: $(addprefix matrix-,$(subst :,-,$(MATRIX)))  ## Test the oldest and newest Python and torch

# conda-forge has each Python, and CPU builds of torch that spare several GB of CUDA libraries.
matrix-%: VERSIONS = $(subst -, ,$*)
matrix-%:
	test -x .envs/$@/bin/python || micromamba create --yes --quiet --prefix $(CURDIR)/.envs/$@ --channel conda-forge \
		python=$(word 1,$(VERSIONS)) 'pytorch=$(word 2,$(VERSIONS))=cpu*' pip
	.envs/$@/bin/python -m pip install --quiet torch==$(word 2,$(VERSIONS)) --editable '.[dev]'
	.envs/$@/bin/python $(TEST) $(ARGS)

emulator-matrix: $(addprefix emulator-,$(EMULATOR_MATRIX))  ## Test the emulator on other builds of torch

emulator-%:
	test -x .envs/$@/bin/python || $(PYTHON) -m venv .envs/$@
	.envs/$@/bin/python -m pip install --quiet torch==$* --editable '.[dev]'
	.envs/$@/bin/python $(TEST) tests/integration/emulator/test_commands.py tests/integration/emulator/test_recorded.py $(ARGS)
	.envs/$@/bin/python $(TEST) -m "cuda or emulator" $(EMULATED) --ignore tests/integration/test_corpus.py \
		--ignore tests/integration/test_breakdown.py $(ARGS)
# torch 2.6 takes 1 MiB for cuBLASLt in each operation, which would move the peaks of these small models.
	CUBLASLT_WORKSPACE_SIZE=1 .envs/$@/bin/python $(TEST) -m cuda $(EMULATED) tests/integration/test_breakdown.py $(ARGS)

# This environment sees the machine's own packages, so its torch is the one that fits the GPU.
test-gpu:  ## Run the tests that need a GPU
	$(PYTHON) -c "import sys, torch; torch.cuda.is_available() or sys.exit('This torch finds no GPU.')"
	$(PYTHON) -m venv .venv-gpu
	$(PYTHON) -c "import site; print(*site.getsitepackages(), site.getusersitepackages(), sep='\n')" \
		> "$$(.venv-gpu/bin/python -c "import site; print(site.getsitepackages()[0])")/machine.pth"
	.venv-gpu/bin/python -m pip install --quiet \
		"torch==$$($(PYTHON) -c 'import torch; print(torch.__version__)')" --editable '.[dev]'
	.venv-gpu/bin/python -m pytest -m cuda $(ARGS)

$(READY):
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --constraint $(CONSTRAINTS) --editable '.[dev]'
	$(BIN)/python -m compileall -q memleak scenarios _memleak_hook
	rm -f $(VENV)/.ready-*
	touch $@
