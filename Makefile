PYTHON ?= python$(file < .python-version)
BIN := .venv/bin

.PHONY: demo test lint pins

# The demo needs no extra, so it does not wait for PyTorch.
demo: .venv/installed-plain
	$(BIN)/maculink demo

test: .venv/installed tests/reports/dcmjs/node_modules
	$(BIN)/pytest -n 2 --dist worksteal

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

tests/reports/dcmjs/node_modules: tests/reports/dcmjs/package-lock.json
	npm ci --prefix $(@D) --no-audit --no-fund
	touch $@

# After an upgrade in .venv that has passed the tests.
pins:
	$(BIN)/pip freeze --exclude-editable > constraints.txt

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed-plain: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --constraint constraints.txt --editable .
	touch $@

.venv/installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --constraint constraints.txt --editable '.[dev]'
	touch $@ .venv/installed-plain
