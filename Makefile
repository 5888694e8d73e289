# Each target does its own set-up, in .venv.
PYTHON ?= python3
TORCH ?= torch==2.13.0
BIN := $(CURDIR)/.venv/bin
PIP := $(BIN)/pip install --quiet --disable-pip-version-check
PYTEST := $(BIN)/pytest -q -n auto --maxprocesses 4 --dist worksteal

# An older transformers is laid over the newest through PYTHONPATH, with the libraries that must match it.
RELEASES := 4.48.3 4.56.1
WITH_4.48.3 := 'tokenizers==0.21.*'
WITH_4.51.3 := 'tokenizers==0.21.*'
WITH_4.56.1 := 'tokenizers==0.22.*'
TESTS_4.48.3 := tests/trainer tests/device
TESTS_4.56.1 := tests/trainer tests/device

.PHONY: demo test test-releases lint docs
.SECONDARY:

demo: .venv/installed
	$(BIN)/python examples/demo.py

test: .venv/installed-dev
	$(PYTEST)
	$(PYTEST) --simulated-device

test-releases: $(addprefix test-,$(RELEASES))

test-%: .venv/releases/%
	PYTHONPATH=$(CURDIR)/$< $(PYTEST) $(filter-out tests/device%,$(TESTS_$*))
	PYTHONPATH=$(CURDIR)/$< $(PYTEST) --simulated-device $(filter tests/device%,$(TESTS_$*))

lint: .venv/installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/installed-dev
	$(BIN)/python -m docs.generate

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(PIP) '$(TORCH)'
	$(PIP) -e .
	touch $@

.venv/installed-dev: .venv/installed
	$(PIP) -e '.[dev]'
	touch $@

.venv/releases/%: | .venv/installed-dev
	rm -rf $@.part
	$(PIP) --no-deps --target $@.part transformers==$* 'huggingface_hub<1' datasets==3.6.0 $(WITH_$*)
	mv $@.part $@
