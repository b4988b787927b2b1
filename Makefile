PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: report test test-long test-old-torch lint lab install

report: $(VENV)/.installed
	$(BIN)/normlab render

lab: $(VENV)/.installed
	PATH="$$(cd $(BIN) && pwd):$$PATH" $(BIN)/jupyter lab notebooks

install: $(VENV)/.installed

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# One thread each, or the two test processes and their workers fight over the cores.
test: lint
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadfile --durations 10

# The sweeps over seeds and over faulty kernels, and the other tests that take minutes.
test-long: $(VENV)/.installed-dev
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 -m long --durations 10

# Downloads torch 2.8.0 and 2.10.0 (about 4 GB each) the first time.
test-old-torch: $(VENV)/.installed-dev
	$(BIN)/pytest -m old_torch

$(VENV)/.installed: pyproject.toml requirements.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "normlab needs Python 3.11 or later: make PYTHON=python3.12")'
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	@# torch goes first and alone, so that it picks its own release of Triton.
	$(BIN)/python -m pip install 'torch>=2.8'
	$(BIN)/python -m pip install -e .
	touch $@

$(VENV)/.installed-dev: $(VENV)/.installed
	$(BIN)/python -m pip install -e '.[dev]'
	touch $@
