PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip
INSTALL = $(PIP) install --quiet --constraint constraints.txt

.PHONY: demo test test-gpu install lint installs benchmarks constraints

demo: .venv/has-core
	$(BIN)/offbeat train CartPole-v1

test: .venv/has-test
	$(BIN)/python -m pytest --numprocesses 2

test-gpu: .venv/has-test
	OFFBEAT_TEST_GPU=1 $(BIN)/python -m pytest -m gpu

install: .venv/has-all .venv/has-test .venv/has-lint

lint: .venv/has-test .venv/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

installs: .venv/has-test
	$(BIN)/python tests/installs.py python3.11 wheel
	$(BIN)/python tests/installs.py python3.13 git
	$(BIN)/python tests/installs.py python3.11 floors

benchmarks: .venv/has-all
	for script in speed time_to_return engines learning audit_speed audit_accuracy audit_rollouts trl_hook cloning cloning_speed warm_start \
			off_policy off_policy_time off_policy_speed practical cost_limit sweeps large_batches mjlab_training \
			reading_speed estimate_coverage breadth lag sampling_speed dreaming_speed dreaming tuning_speed tuning tenfold; do \
		$(BIN)/python benchmarks/$$script.py || exit; \
	done
	for part in learn rank; do $(BIN)/python benchmarks/offline_learning.py $$part || exit; done

# Pins whatever .venv holds. Local suffixes such as +cpu go, so that any build of that version will do.
constraints: install
	$(BIN)/python -m pip list --format freeze --exclude offbeat --exclude pip | sed 's/+.*//' > constraints.txt

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/has-core: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable .
	@touch $@

.venv/has-%: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable ".[$*]"
	@touch $@
