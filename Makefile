PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo test lint

install: .venv/installed

# What running needs, and then the tools and extras for the tests.
.venv/runnable: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

.venv/installed: .venv/runnable
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@

# A finished run is never overwritten, so each demo takes the first free folder.
demo: .venv/runnable
	@run=runs/demo; n=1; while [ -e $$run ]; do n=$$((n + 1)); run=runs/demo-$$n; done; \
	$(BIN)/stagelm fit --config demo --run_dir $$run

# Three workers for two cores, since tests with several ranks often wait.
test: install
	$(BIN)/pytest --numprocesses 3 --dist loadfile --no-loadscope-reorder

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
