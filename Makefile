PYTHON ?= python3
BIN := .venv/bin
# mypy and import-linter want the package's folder to carry the package's name, whatever the checkout is called.
LINKED = links=$$(mktemp -d) && trap 'rm -rf "$$links"' EXIT && ln -s "$(CURDIR)" "$$links/lmkiln" &&

.PHONY: venv demo lint format test test-slow test-gpu benchmark gpu-check

venv: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable '.[dev,az,dask,docker,gs,kubernetes,login,postgres,quantize,s3,web]'
	$(BIN)/python -m compileall -q -x '/(\.|tests/|workspace/)' .
	$(BIN)/python -m compileall -qq -j 0 -x /tests/ .venv/lib || true  # as pip would, but on all cores; some files are for other Pythons
	touch $@

demo: venv
	$(BIN)/lmkiln demo

lint: venv
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(LINKED) cd "$$links" && "$(CURDIR)/$(BIN)/mypy" --num-workers 2 --config-file lmkiln/pyproject.toml --cache-dir lmkiln/.mypy_cache -p lmkiln
	$(LINKED) PYTHONPATH="$$links" $(BIN)/lint-imports --no-cache

format: venv
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

test: venv
	$(BIN)/pytest -n 2 --dist loadgroup -m 'not slow'

# These tests spend a part of their time waiting, so three workers keep two cores busy.
test-slow: venv
	$(BIN)/pytest -n 3 --dist loadgroup --no-loadscope-reorder -m slow

# These three need no set-up: any Python with the trainer's dependencies will do, as on a GPU node.
ANY_PYTHON = $(firstword $(wildcard $(BIN)/python) $(PYTHON))

test-gpu:
	$(LINKED) PYTHONPATH="$$links:$$PYTHONPATH" $(ANY_PYTHON) -m pytest tests/gpu

benchmark:
	$(LINKED) PYTHONPATH="$$links:$$PYTHONPATH" $(ANY_PYTHON) benchmarks/speed.py

OUT ?= build
gpu-check:
	$(LINKED) PYTHONPATH="$$links:$$PYTHONPATH" $(ANY_PYTHON) benchmarks/gpu_check.py "$(OUT)"
