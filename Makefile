PYTHON ?= python3
VENV := .venv
export PATH := $(CURDIR)/$(VENV)/bin:$(PATH)
INSTALL := $(VENV)/bin/python -m pip install --quiet --disable-pip-version-check
PIN := uv pip compile --quiet --universal --python-version 3.15 --upgrade --generate-hashes --no-header --no-annotate

.PHONY: demo test test-slow pythons soak mutants lint bench pin

# The first check must exit 1: finding the double refund is the point.
demo: $(VENV)/demo.installed
	$(VENV)/bin/indoubt check examples/langgraph-refund/faulty --depth 1; test $$? -eq 1
	$(VENV)/bin/indoubt check examples/langgraph-refund/fixed --depth 1 --require recovered

# Compiled first, or with PYTHONDONTWRITEBYTECODE each of the commands under test would compile its own sources.
test: lint
	$(VENV)/bin/python -m compileall -q src
	$(VENV)/bin/pytest --quiet --numprocesses 3 --dist worksteal -m "not slow"

# The tests that wait in real time, or start a framework many times over. CI runs them after `make test`.
test-slow: $(VENV)/dev.installed
	$(VENV)/bin/python -m compileall -q src
	$(VENV)/bin/pytest --quiet --numprocesses 3 --dist worksteal -m slow

# Interpreters that an agent may have, where its libraries need an older one. Without them, their tests are skipped.
pythons: .pythons/3.9/bin/python .pythons/3.14/bin/python

.pythons/%/bin/python: | $(VENV)/dev.installed
	if command -v micromamba >/dev/null; then micromamba create --quiet --yes --prefix $(CURDIR)/.pythons/$* --channel conda-forge python=$*; \
	else uv venv --quiet --python $* .pythons/$*; fi

# The soaks, races and example checks at their full size, and the cases that CI has no time for. It takes well over an hour.
soak: $(VENV)/dev.installed
	$(VENV)/bin/pytest --quiet --full --capture=no -k "random_kills or specimens_codes or no_acknowledged_write or after_a_revocation or each_example or random_changes or 2000_runs or blind_spot or replays_every_time or transactional_effect_recovers or full_only"

# From scratch, since mutmut keeps a survivor's result when only the tests have changed.
mutants: $(VENV)/dev.installed
	rm -rf mutants
	$(VENV)/bin/mutmut run
	@$(VENV)/bin/mutmut results --all true | awk -F. '/__mutmut_/ { all[$$2]++; dead[$$2] += /: (killed|timeout)$$/ } \
		END { for (group in all) { printf "%s: %d of %d mutants die\n", group, dead[group], all[group]; \
		low += dead[group] < 0.9 * all[group] } exit low || !NR }'

lint: $(VENV)/dev.installed
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy --strict src
	$(VENV)/bin/lint-imports

# Every feature beside its peer or baseline. It takes about an hour, and wants an idle machine.
bench: $(VENV)/dev.installed
	@for name in check runtime scale grade study database ledger transaction watch server retention; do \
		$(VENV)/bin/python -u benchmarks/$${name}_speed.py || exit; done

# Needs uv.
pin:
	$(PIN) pyproject.toml --all-extras --group dev -o requirements/dev.txt
	$(PIN) pyproject.toml --group demo -c requirements/dev.txt -o requirements/demo.txt

$(VENV)/bin/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 15) and "Python 3.15 or newer is needed: make PYTHON=python3.15")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/%.installed: requirements/%.txt pyproject.toml | $(VENV)/bin/pip
	$(INSTALL) --require-hashes --no-deps --requirement $<
	$(INSTALL) --no-deps --no-build-isolation --editable .
	@touch $@
