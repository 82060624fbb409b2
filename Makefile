# Each target creates the environment that it needs.
PYTHON ?= python3
OLDEST_PYTHON ?= python3.10
PYTEST = -m pytest -n 2 $(ARGS)
# Keeps freed memory in the process. Otherwise page faults decide the timings.
ALLOCATOR = MALLOC_TRIM_THRESHOLD_=8000000000 MALLOC_MMAP_MAX_=0 MALLOC_ARENA_MAX=1

.PHONY: demo test test-quick format lint docs smoke benchmark gpu-report
.PHONY: test-simulated-gpu test-oldest-lightning test-oldest test-newest test-without-lightning

demo: .venv/ready
	.venv/bin/python examples/burgers_pinn.py $(ARGS)

test: .venv/ready
	.venv/bin/python $(PYTEST)

QUICK = lightning_inputgrad/metrics lightning_inputgrad/ops tests/evaluation tests/metrics tests/upstream tests/test_layers.py \
	tests/test_stages.py tests/distributed/test_logging.py tests/ops/forward/test_rules.py tests/ops/forward/test_scripts.py \
	tests/ops/reverse tests/ops/test_same_answer.py
test-quick: .venv/ready
	.venv/bin/python $(PYTEST) $(QUICK)

# The smoke test is among these. On real cards, the same tests run under `make test`.
test-simulated-gpu: .venv/ready
	.venv/bin/python $(PYTEST) --simulate-gpu -m gpu tests

format: .venv/ready
	.venv/bin/ruff check --fix-only .
	.venv/bin/ruff format .

lint: .venv/ready
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy

# MkDocs reads one folder, and the pages link to files beside theirs.
docs: .venv/ready
	rm -rf build/manual
	mkdir -p build/manual
	cp -R README.md CHANGELOG.md CONTRIBUTING.md LICENSE docs examples build/manual
	.venv/bin/mkdocs build --strict

# `make smoke ARGS=--require-gpus` fails where it would fall back to the CPU.
smoke: .venv/ready
	.venv/bin/python -m tests.smoke $(ARGS)

BENCHMARKS ?= networks small_networks engines corrected_functions applications peers gpu_model evaluation many_ranks process_map
benchmark: .venv/ready
	set -e; for name in $(BENCHMARKS); do $(ALLOCATOR) .venv/bin/python benchmarks/$$name.py $(ARGS); done

# Installs nothing, so it works without a network. `make gpu-report ARGS=--simulate` rehearses it without a GPU.
gpu-report:
	$(PYTHON) benchmarks/gpu_report.py $(ARGS)

test-oldest-lightning: .venv-oldest-lightning/ready
	PYTHONPATH=$(CURDIR)/.venv-oldest-lightning .venv/bin/python $(PYTEST)

test-oldest: .venv-oldest/ready
	.venv-oldest/bin/python $(PYTEST)

test-newest:
	$(PYTHON) -m venv .venv-newest
	.venv-newest/bin/pip install --quiet --upgrade --upgrade-strategy eager -e '.[test]' lightning
	.venv-newest/bin/python $(PYTEST)

test-without-lightning: .venv-without-lightning/ready
	.venv-without-lightning/bin/python $(PYTEST)

.venv/ready: pyproject.toml constraints/tested.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install -c constraints/tested.txt -e '.[dev]'
	touch $@

.venv-without-lightning/ready: pyproject.toml constraints/tested.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install -c constraints/tested.txt -e '.[test]'
	touch $@

.venv-oldest/ready: pyproject.toml constraints/oldest.txt constraints/oldest-lightning.txt
	$(OLDEST_PYTHON) -m venv $(@D)
	$(@D)/bin/pip install -c constraints/oldest.txt -e '.[test]' lightning
	touch $@

# Laid over `.venv`, which saves a second copy of torch.
.venv-oldest-lightning/ready: .venv/ready constraints/oldest-lightning.txt
	.venv/bin/pip install --upgrade --no-deps --target $(@D) -r constraints/oldest-lightning.txt
	touch $@
