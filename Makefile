PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

.PHONY: demo test lint bench publish

demo: $(READY)
	$(BIN)/python cli.py run --defense adyolo --attack whitebox

test: $(READY)
	$(BIN)/python -m pytest $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(READY)
	$(BIN)/python -m pytest tests/speed --benchmark-quiet $(ARGS)

publish: $(READY)
	$(BIN)/python cli.py reproduce --suite inria --no-photos --out leaderboard/results
	$(BIN)/python cli.py leaderboard leaderboard/results --out leaderboard/results/README.md

$(READY): pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --editable '.[dev]'
	touch $@
