PYTHON ?= python3.11
BIN := .venv/bin
# Put before each command that starts Ray or MLflow, for a sandbox.
SANDBOX ?=
# The demo's photos: Tux Paint's stamps, by default from their Debian package.
UNPACKED_STAMPS := build/stamps
STAMPS ?= $(UNPACKED_STAMPS)
FETCH_BASE := from raycap.models.hub import whole_folder; from raycap.vlm.settings import DEFAULT_BASE; whole_folder(DEFAULT_BASE)
FETCH_TAGGER := from raycap.models.hub import SIGLIP2, whole_folder; whole_folder(SIGLIP2)
PYTEST := $(SANDBOX) $(BIN)/pytest -q -n 2 --dist loadgroup --no-loadscope-reorder

.PHONY: demo test test-fast test-long lint install weights

demo: install | $(STAMPS)
	$(BIN)/python -c '$(FETCH_BASE)'
	$(BIN)/python -c '$(FETCH_TAGGER)'
	$(SANDBOX) $(BIN)/python jobs/demo.py "$(STAMPS)" build/demo

# The package is only unpacked, so this needs no root.
$(UNPACKED_STAMPS):
	rm -rf build/stamps-download && mkdir -p build/stamps-download
	cd build/stamps-download && apt-get download tuxpaint-stamps-default || \
		{ echo "Run apt-get update, or without apt: make demo STAMPS=FOLDER (see docs/guide.md)."; exit 1; }
	dpkg-deb --extract build/stamps-download/*.deb build/stamps-download/files
	mv build/stamps-download/files/usr/share/tuxpaint/stamps $@
	rm -rf build/stamps-download

test: weights
	$(PYTEST) -m "not long"

# One at a time, since a job on Ray fills the machine. Those that make network namespaces need root.
test-long: weights
	$(SANDBOX) $(BIN)/pytest -q -m long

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
