PYTHON ?= python3.11
BIN := .venv/bin
# Put before each command that starts Ray or MLflow, for a sandbox.
SANDBOX ?=

.PHONY: demo test test-all test-fast lint install weights

demo: install
	$(SANDBOX) $(BIN)/python jobs/turbo.py --data scenes

test: weights
	$(SANDBOX) $(BIN)/pytest -q -m "not long"

test-all: weights
	$(SANDBOX) $(BIN)/pytest -q

test-fast: install
	$(SANDBOX) $(BIN)/pytest -q -m "not ray and not slow"

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: .venv/installed

# The pre-trained models of the demo and the tests, so that both can then run with no network.
weights: install
	$(BIN)/python -c 'from raycap.models.backbone import fetch_weights as get; get("resnet18.a1_in1k"); get("resnet50.a1_in1k")'
	$(BIN)/hf download --quiet facebook/dinov2-small model.safetensors
	$(BIN)/hf download --quiet sentence-transformers/all-MiniLM-L6-v2 model.safetensors tokenizer.json

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@
