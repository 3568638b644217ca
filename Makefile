PYTHON ?= python3
# On a machine with other cards: make demo TARGET=auto
TARGET ?= rtx4090,rtx5090
BIN := .venv/bin
READY := .venv/ready

.PHONY: setup demo test test-slow lint

setup: $(READY)

$(READY): pyproject.toml constraints.txt runtime/requirements.txt compiler/requirements.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@

demo: $(READY)
	$(BIN)/infc compile HuggingFaceTB/SmolLM2-135M-Instruct --target $(TARGET) --quant q5_k -o smol
	$(BIN)/infc inspect smol
	$(BIN)/infc run smol -p "What is the capital of France?" -n 100

test: $(READY)
	$(BIN)/pytest -q -n 2 -m "not slow"

test-slow: $(READY)
	$(BIN)/pytest -q -n 2 -m slow

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo
