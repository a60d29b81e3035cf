PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# The tests start hundreds of Pythons, and each would compile the source again.
unexport PYTHONDONTWRITEBYTECODE
# Checkers must see capabilities/ where it installs, inside the package, so they get a copy laid out so.
AS_INSTALLED = tree=$$(mktemp -d) && trap 'rm -r $$tree' EXIT && cp -r coderuntime $$tree && \
	cp -r capabilities $$tree/coderuntime && cd $$tree &&
# One process more than there are cores, since tests also wait: for a timeout, or for the disk.
PYTEST = $(BIN)/python -m pytest -n $$(($$(nproc) + 1)) --maxprocesses 4 --dist loadfile

.PHONY: demo test test-all lint types bench stress clean

demo: $(VENV)/.core
	$(BIN)/python examples/demo.py

test: $(VENV)/.test
	$(PYTEST) -p quick_run -p reused_servers $(ARGS)

test-all: $(VENV)/.test-all
	$(PYTEST) $(ARGS)

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(AS_INSTALLED) PYTHONPATH=. $(abspath $(BIN))/lint-imports --no-cache --no-logo $(CURDIR)/pyproject.toml

types: $(VENV)/.lint $(VENV)/.test
	$(AS_INSTALLED) $(abspath $(BIN))/mypy --strict --config-file $(CURDIR)/pyproject.toml \
		--cache-dir $(CURDIR)/.mypy_cache coderuntime

bench: $(VENV)/.bench
	$(BIN)/python benchmarks/speed.py $(ARGS)

stress: $(VENV)/.test-all
	CODERUNTIME_STRESS=1 $(BIN)/python -m pytest --timeout 3600 -m stress $(ARGS)
	$(BIN)/python tests/guards.py

clean:
	rm -rf $(VENV) .envs build dist *.egg-info

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.core: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

$(VENV)/.%: pyproject.toml | $(BIN)/python
	@# uv is quicker, but reads only the index from pip's settings. A worker can't write bytecode.
	.ci/uv-install $(BIN)/python --compile-bytecode --editable ".[$*]" || \
		$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
