PYTHON ?= python3
BIN := .venv/bin
# The tests start many interpreters. Compiling what they import once is quicker than compiling everything installed.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test check long lint simulator chromium

demo: .venv/.core
	$(BIN)/python -m marl.experiments.walker_ddpg $(FLAGS)

test:
	$(MAKE) -j 2 chromium lint simulator
	$(BIN)/pytest -q -n 2 --dist worksteal -m "not long"

long: .venv/.dev
	$(BIN)/pip install -q --no-compile -c constraints.txt -e ".[jaxmarl]"
	$(BIN)/pytest -q -n 2 --dist worksteal -m long

check: lint
	$(BIN)/pytest -q -n 2 --dist worksteal -m "not slow and not long"

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo --no-cache

# Beside lint, on the core that it leaves idle. Otherwise both of pytest's workers may compile it, for the CPU and for a GPU.
simulator: .venv/.dev
	$(BIN)/python -c "import marl; marl.make_batched('marl/multiwalker-v0').reset()"
	$(BIN)/python -c "from marl.tasks.walker import ptx; ptx.one_lane_code(3)"

# For the tests of marl browse: one that is there already, else Debian's if we may install it, else Playwright's own.
chromium:
	command -v chromium || command -v chromium-browser || command -v google-chrome || \
	(test -w /var/lib/dpkg && apt-get update -qq && apt-get install -qq --no-install-recommends chromium > /dev/null) || \
	($(MAKE) .venv/.dev && $(BIN)/playwright install chromium)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.core: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/pip install -q -c constraints.txt -e .
	touch $@

.venv/.dev: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/pip install -q --no-compile -c constraints.txt -e ".[dev]"
	touch $@ .venv/.core
