# Each target does its own set-up, in .venv.
PYTHON ?= python3
TORCH ?= torch==2.13.0
BIN := $(CURDIR)/.venv/bin
# Compiling all that is installed takes minutes, so Python compiles what is imported, and must be allowed to keep it.
PIP := $(BIN)/pip install --quiet --disable-pip-version-check --no-compile
unexport PYTHONDONTWRITEBYTECODE
# uv is minutes quicker, but knows nothing of pip's configuration. So it is a choice, and torch always comes by pip.
ifdef WITH_UV
INSTALL := $(BIN)/uv pip install --quiet --python $(BIN)/python
FIRST := --no-deps uv
else
INSTALL := $(PIP)
endif
WORKERS ?= auto
PYTEST := $(BIN)/pytest -q -n $(WORKERS) --maxprocesses 4 --dist worksteal

# An older transformers is laid over the newest through PYTHONPATH, with the libraries that must match it.
RELEASES := 4.48.3 4.56.1 4.51.3
WITH_4.48.3 := 'tokenizers==0.21.*'
WITH_4.51.3 := 'tokenizers==0.21.*'
WITH_4.56.1 := 'tokenizers==0.22.*' diffusers==0.35.2
# Each runs what differs in it, which keeps CI short.
trainer = $(patsubst %,tests/integrations/transformers/test_%.py,$(1))
device = $(addprefix tests/device/,$(1))
TESTS_4.48.3 := $(addprefix tests/,integrations/transformers engine guards memory telemetry distributed sinks) \
	$(call device,telemetry/test_measuring.py $(patsubst %,memory/test_%.py,evaluation pressure recomputing recovery))
TESTS_4.51.3 := $(call device,loading memory/test_streaming.py integrations/test_launched.py)
TESTS_4.56.1 := $(call trainer,changed_resume lifecycle loss_weight resume steps) tests/telemetry/test_telemetry.py \
	tests/guards/test_updates.py tests/integrations/diffusers \
	$(call device,loading integrations/test_pipelines.py integrations/test_pipeline_habits.py)

# The files that cover the most for their CPU time. None needs a model from the Hub or a browser.
QUICK_ON_CPU := $(addprefix tests/,engine guards/test_updates.py telemetry/test_telemetry.py report snapshots probes) \
	$(addprefix tests/,core/test_patching.py core/test_settings.py integrations/diffusers test_public_names.py) \
	$(call trainer,lifecycle loss_weight resume steps stored_checkpoint)
QUICK_ON_DEVICE := $(call device,telemetry loading integrations/test_pipelines.py) \
	$(call device,memory/test_evaluation.py memory/test_recovery.py)

.PHONY: prepare demo test test-quick test-releases test-add-ons lint hooks docs site bench gpu-check gpu-rehearsal
.SECONDARY:

demo: .venv/installed
	$(BIN)/python examples/demo.py

# What the tests would otherwise wait for on one core. `make -j` does it side by side.
prepare: .venv/simulated-device .venv/add-ons $(addprefix .venv/releases/,$(RELEASES))

test: .venv/installed-dev
	$(PYTEST)
	$(PYTEST) --simulated-device

test-quick: .venv/installed-dev
	$(PYTEST) $(QUICK_ON_CPU)
	$(PYTEST) --simulated-device $(QUICK_ON_DEVICE)

test-releases: $(addprefix test-,$(RELEASES))

# These are laid over too, since accelerate works otherwise wherever they are installed.
test-add-ons: .venv/add-ons
	PYTHONPATH=$(CURDIR)/$< $(PYTEST) tests/add_ons

test-%: ON_CPU = $(filter-out tests/device%,$(TESTS_$*))
test-%: .venv/releases/%
	$(if $(ON_CPU),PYTHONPATH=$(CURDIR)/$< $(PYTEST) -m 'not newest_only' $(ON_CPU))
	PYTHONPATH=$(CURDIR)/$< $(PYTEST) -m 'not newest_only' --simulated-device $(filter tests/device%,$(TESTS_$*))

lint: .venv/installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

hooks: .venv/installed-dev
	$(INSTALL) pre-commit
	$(BIN)/pre-commit install

docs: .venv/installed-dev
	$(BIN)/python -m docs.generate
	$(BIN)/observatory dashboards dashboards --force
	$(BIN)/python -m docs.blocks

site: .venv/installed-dev
	$(BIN)/mkdocs build --strict

bench: .venv/installed-bench
	$(BIN)/python -m benchmarks.overhead
	$(BIN)/python -m benchmarks.hot_path
	$(BIN)/python -m benchmarks.loops
	$(BIN)/python -m benchmarks.real_jobs
	$(BIN)/python -m benchmarks.exit_delay
	$(BIN)/python -m benchmarks.short_calls
	$(BIN)/python -m benchmarks.fine_tune

# This one installs nothing: it is for a machine with a GPU, no network and its own torch.
gpu-check:
	$(PYTHON) -m benchmarks.gpu_check $(ARGS)

gpu-rehearsal: .venv/installed-dev
	$(BIN)/python -m benchmarks.gpu_check --rehearse $(ARGS)

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(PIP) $(FIRST) '$(TORCH)'
	$(INSTALL) -e .
	touch $@

.venv/installed-dev: .venv/installed
	$(INSTALL) -e '.[dev]'
	touch $@

.venv/installed-bench: .venv/installed-dev
	$(INSTALL) -e '.[bench]'
	touch $@

.venv/simulated-device: tests/support/simdev/device.cpp | .venv/installed-dev
	$(BIN)/python -c 'from tests.support import simdev; simdev.install(); import tests.support.toys'
	touch $@

.venv/add-ons: | .venv/installed-dev
	rm -rf $@.part
	DS_ACCELERATOR=cpu $(INSTALL) --no-deps --target $@.part deepspeed hjson msgpack py-cpuinfo lomo-optim
	mv $@.part $@

.venv/releases/%: | .venv/installed-dev
	rm -rf $@.part
	$(INSTALL) --no-deps --target $@.part transformers==$* 'huggingface_hub<1' datasets==3.6.0 $(WITH_$*)
	mv $@.part $@
