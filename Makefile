PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install -c constraints.txt
PART ?= 0/1
# One thread each, or the test processes and their workers fight over the cores.
PYTEST ?= OMP_NUM_THREADS=1 $(BIN)/pytest --durations 10
unexport PYTHONDONTWRITEBYTECODE

.PHONY: report test test-long test-old-torch test-sweep test-gpu lint lab install

report: $(VENV)/.installed
	$(BIN)/normlab render

lab: $(VENV)/.installed
	PATH="$$(cd $(BIN) && pwd):$$PATH" $(BIN)/jupyter lab notebooks

install: $(VENV)/.installed

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

test: lint
	$(PYTEST) -n 2 --dist loadfile

test-long: $(VENV)/.installed-dev
	$(PYTEST) -n 2 --dist loadfile --part $(PART) -m 'long and not sweep and not old_torch'

# Downloads torch 2.10.0 (about 4 GB) the first time.
test-old-torch: $(VENV)/.installed-dev
	$(PYTEST) -m 'old_torch and not sweep'

# Every seed, faulty kernel and torch release. PART=3/20 takes a twentieth, and no other torch.
test-sweep: $(VENV)/.installed-dev
	$(PYTEST) -n 2 --part $(PART) -m 'sweep$(if $(filter-out 0/1,$(PART)), and not old_torch)'

test-gpu: $(VENV)/.installed-dev
	$(PYTEST) -n 8 -m '(gpu or any_device) and not whole_gpu and not sweep and not old_torch'
	$(PYTEST) -m whole_gpu

$(VENV)/.installed: pyproject.toml requirements.txt constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "normlab needs Python 3.11 or later: make PYTHON=python3.12")'
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	@# torch goes first and alone, so that it picks its own release of Triton.
	$(INSTALL) 'torch>=2.8'
	$(INSTALL) -e .
	touch $@

$(VENV)/.installed-dev: $(VENV)/.installed
	$(INSTALL) -e '.[dev]'
	touch $@
