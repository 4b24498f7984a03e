PYTHON ?= python3.11
BIN := .venv/bin
# Put before each command that starts Ray or MLflow, for a sandbox.
SANDBOX ?=
FETCH_BASE := from raycap.models.hub import whole_folder; from raycap.vlm.settings import DEFAULT_BASE; whole_folder(DEFAULT_BASE)
FETCH_TAGGER := from raycap.models.hub import SIGLIP2, whole_folder; whole_folder(SIGLIP2)
PYTEST := $(SANDBOX) $(BIN)/pytest -q -n 2 --dist loadgroup --no-loadscope-reorder

.PHONY: demo test test-fast test-long lint install weights

demo: install
	$(BIN)/python -c '$(FETCH_BASE)'
	$(BIN)/python -c '$(FETCH_TAGGER)'
	$(BIN)/python jobs/demo_photos.py build/demo
	$(SANDBOX) $(BIN)/python jobs/train.py --data build/demo --ps3.steps 30

test: weights
	$(PYTEST) -m "not long"

# One at a time, since each fills the machine. Those that make network namespaces need root.
test-long: weights
	$(SANDBOX) $(BIN)/pytest -q -m long tests/jobs

test-fast: install
	$(PYTEST) -m "not ray and not slow and not long"

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: .venv/installed

# The pre-trained models of the demo and the tests, so that both can then run with no network.
weights: install
	$(BIN)/python -c 'from raycap.lstm.backbone import fetch_weights as get; get("resnet18.a1_in1k"); get("resnet50.a1_in1k"); get("facebook/dinov2-small")'
	$(BIN)/python -c 'from raycap.lstm.embeddings import fetch_embeddings as get; get("sentence-transformers/all-MiniLM-L6-v2")'
	$(BIN)/python -c '$(FETCH_BASE)'
	$(BIN)/python -c '$(FETCH_TAGGER)'

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@
