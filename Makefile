# uv finds or downloads the Python of .python-version. PYTHON only installs uv, if it is missing.
PYTHON ?= python3
EXTRAS ?= dev
VERSION := $(shell cat .python-version)
UV := $(or $(shell command -v uv),.uv/bin/uv)
BIN := .venv/bin
INSTALLED := .venv/.installed-$(EXTRAS)

.PHONY: install demo test quick lint lock

install: $(INSTALLED)

demo: install
	BRATS_DATA= $(BIN)/python -m brats_jax.train --config=configs/omnet.py

test: lint
	$(BIN)/python -m pytest -n 2 --dist worksteal

quick: install
	$(BIN)/python -m pytest -n 2 --dist worksteal -m "not slow"

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Pins the latest release of every dependency, with every extra and JAX's CUDA plug-in.
lock: | $(UV)
	echo "jax[cuda13]" | $(UV) pip compile pyproject.toml - --quiet --upgrade --all-extras \
		--python-version $(VERSION) --python-platform linux --no-annotate \
		--custom-compile-command "make lock" --output-file requirements.lock

$(INSTALLED): pyproject.toml setup.py requirements.lock | $(BIN)/python$(VERSION) $(UV)
	$(UV) pip install --quiet --python .venv --constraint requirements.lock --editable ".[$(EXTRAS)]"
	touch $@

$(BIN)/python$(VERSION): | $(UV)
	@$(UV) venv --quiet --clear --seed --python $(VERSION) .venv || { \
		echo "Could not find or download Python $(VERSION). Install it, for example from python.org or" \
			"with 'conda create -n brats python=$(VERSION)', put python$(VERSION) on PATH, and run make again."; \
		exit 1; } >&2

.uv/bin/uv:
	@$(PYTHON) -m venv .uv && .uv/bin/pip install --quiet uv || { \
		echo "Could not install uv with $(PYTHON). Install uv, or Python's venv module" \
			"(python3-venv on Debian), and run make again."; \
		exit 1; } >&2
