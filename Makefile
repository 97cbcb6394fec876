PYTHON ?= python3
VENV ?= .venv
# Further requirements for pip, such as jax==0.9.2.
PINS ?=
BIN = $(VENV)/bin
# Reordering would leave the few long tests of the campaign to run last, on one core.
PYTEST = $(BIN)/python -m pytest -n auto --maxprocesses 8 --dist loadgroup --no-loadscope-reorder
# adelie needs an older NumPy than JAX does.
ADELIE = .venv-adelie

.PHONY: demo test test-all campaign lint docs tutorials bench bench-cold bench-memory

demo: $(VENV)/.dev
	$(BIN)/python examples/demo.py

test: $(VENV)/.dev
	$(PYTEST) -m quick $(ARGS)

test-all: $(VENV)/.dev
	$(PYTEST) $(ARGS)

campaign: $(VENV)/.dev
	PYTHONPATH=tests $(BIN)/python -m campaign $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: $(VENV)/.docs
	PATH="$(abspath $(BIN)):$$PATH" zensical build --strict --clean

tutorials: $(VENV)/.dev
	PYTHONPATH=tests $(BIN)/python -m manual $(ARGS)

bench: $(VENV)/.bench $(ADELIE)
	ADELIE_PYTHON="$(abspath $(ADELIE))/bin/python" $(BIN)/python -m benchmarks $(ARGS)

bench-cold: $(VENV)/.dev
	$(BIN)/python -m benchmarks.cold $(ARGS)

bench-memory: $(VENV)/.bench
	$(BIN)/python -m benchmarks.memory $(ARGS)

# If it has no build for this platform, its rows show it as missing.
$(ADELIE):
	$(PYTHON) -m venv $@
	-$@/bin/python -m pip install --quiet adelie

# One stamp file for each extra that has been installed.
$(VENV)/.%: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable ".[$*]" $(PINS)
	touch $@
