PYTHON ?= python3
# On a machine with other cards: make demo TARGET=auto
TARGET ?= rtx4090,rtx5090
# For make card-kit. An empty MODEL leaves real weights out.
CARDS ?= rtx4090
KIT_PYTHON ?= 3.12
MODEL ?= EleutherAI/pythia-14m
ONLY ?=
MOST_MB ?= 55
# For make test-all: the Unix time after which no exhaustive test starts.
DEADLINE ?= 9999999999
# Tests compare the drafters with these. They pin other versions of torch and transformers, and run with ours.
DRAFTER_REFERENCES := dflash==0.1.0 speculators==0.9.0
BIN := .venv/bin
READY := .venv/ready
FREEZER := build/freezer
CONFINED := $(BIN)/python benchmarks/local_cluster.py

.PHONY: setup demo test test-slow test-cluster test-thorough test-all lint lint-workflow audit card-kit binary

setup: $(READY)

$(READY): Makefile pyproject.toml constraints.txt runtime/requirements.txt compiler/requirements.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	$(BIN)/pip install --quiet --no-deps $(DRAFTER_REFERENCES)
	touch $@

demo: $(READY)
	$(BIN)/infc compile HuggingFaceTB/SmolLM2-135M-Instruct --target $(TARGET) --quant q5_k -o smol
	$(BIN)/infc inspect smol
	$(BIN)/infc run smol -p "What is the capital of France?" -n 100

test: $(READY)
	$(BIN)/pytest -q -n 2 --dist worksteal -m "not slow"

test-slow: $(READY)
	$(BIN)/pytest -q -n 2 --dist worksteal -m "slow and not confined"

# Ray and the agents run only in a network namespace that has nothing but loopback.
test-cluster: $(READY)
	$(CONFINED) $(BIN)/pytest -q -m confined

test-thorough: test-slow test-cluster

# For CI: all but test-cluster's in one run, so that they share builds. A third worker fills the others' waits.
test-all: $(READY)
	$(BIN)/pytest -q -n 3 --dist loadgroup --no-loadscope-reorder -m "not confined" --deadline $(DEADLINE)

audit: $(READY)
	$(BIN)/python benchmarks/targets.py
	$(BIN)/python benchmarks/targets.py rtx3090 rtx4090 h100 rtx5090 --quant q5_k --quant q6_k --kv fp8
	$(BIN)/python benchmarks/shapes.py

card-kit: $(READY)
	$(BIN)/python deploy/card_kit.py --cards "$(CARDS)" --python "$(KIT_PYTHON)" --model "$(MODEL)" --only "$(ONLY)" \
		--most-mb "$(MOST_MB)" --output build/infc-card-kit.tar.xz

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy benchmarks deploy
	$(BIN)/lint-imports --no-logo
	@if command -v actionlint >/dev/null; then $(MAKE) --no-print-directory lint-workflow; \
	else echo "actionlint is not installed, so examples/compile.yml is not checked."; fi

lint-workflow:
	actionlint examples/compile.yml

# An environment of its own, so that the build machine needs no torch.
$(FREEZER)/ready: runtime/requirements.txt
	$(PYTHON) -m venv $(FREEZER)
	$(FREEZER)/bin/pip install --quiet --requirement runtime/requirements.txt "pyinstaller>=6.22"
	touch $@

binary: $(FREEZER)/ready
	$(FREEZER)/bin/pyinstaller --noconfirm --clean --log-level WARN --workpath build/binary deploy/infc.spec
