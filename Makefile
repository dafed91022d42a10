PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

.PHONY: demo test test-heavy lint docs

demo: $(READY)
	$(BIN)/python examples/digits.py

test: $(READY)
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -n 2 --dist loadfile

test-heavy: $(READY)
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -n 2 --heavy -m heavy

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: $(READY)
	$(BIN)/mkdocs build --strict

$(READY): pyproject.toml constraints-dev.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -c constraints-dev.txt -e ".[dev]"
	touch $@
