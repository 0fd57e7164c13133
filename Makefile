# Each target makes its own virtual environment under .venvs/ and installs what it needs.
PYTHON ?= python3
ARGS ?=
# The tests start thousands of interpreters, and each would compile the package again.
unexport PYTHONDONTWRITEBYTECODE
integration_tests = $(wildcard $(patsubst %,tests/integration/test_%.py,$(1)))
DROP_IN_TESTS = $(call integration_tests,torch_* install subclassing)
TORCH_TESTS = $(DROP_IN_TESTS) $(call integration_tests,command differential)
LIBRARY_TESTS = $(filter-out $(TORCH_TESTS),$(call integration_tests,*))
OLD_RELEASE_TESTS = $(DROP_IN_TESTS) $(call integration_tests,huggingface accelerate)

.PHONY: demo test lint docs integration integration-torch integration-libraries differential portable test-3.14 test-torch-2.6 compatibility soak flaky bench bench-wide bench-features bench-classes bench-layouts bench-libraries bench-ray clean

demo: .venvs/examples/ready
	.venvs/examples/bin/python examples/digits.py

test: .venvs/test/ready
	.venvs/test/bin/python -m pytest -n 3 $(ARGS)

lint: .venvs/lint/ready
	.venvs/lint/bin/ruff check .
	.venvs/lint/bin/ruff format --check .
	.venvs/lint/bin/mypy

docs: .venvs/docs/ready
	.venvs/docs/bin/mkdocs build --strict

integration: integration-torch integration-libraries

# Apart, since every fork is slow in a process that has imported all the libraries.
integration-torch: .venvs/integration/ready
	tools/loopback-only .venvs/integration/bin/python -m pytest --timeout 300 $(TORCH_TESTS) $(ARGS)

integration-libraries: .venvs/integration/ready
	tools/loopback-only .venvs/integration/bin/python -m pytest --timeout 300 $(LIBRARY_TESTS) $(ARGS)

differential: .venvs/integration/ready
	.venvs/integration/bin/python -m tests.integration.differential $(ARGS)

portable: .venvs/oldest/ready
	SHM_PORTABLE=1 .venvs/oldest/bin/python -m pytest -n 3 -m "not sweep" --start-method spawn $(ARGS)

test-3.14: .venvs/3.14/ready
	.venvs/3.14/bin/python -m pytest -n 3 -m "not sweep" $(ARGS)

test-torch-2.6: .venvs/torch-2.6/ready
	tools/loopback-only .venvs/torch-2.6/bin/python -m pytest --timeout 300 $(OLD_RELEASE_TESTS) $(ARGS)

compatibility:
	tools/check-installs $(PYTHON)

soak: .venvs/test/ready
	.venvs/test/bin/python -m tests.soak $(ARGS)

flaky: .venvs/test/ready
	tools/under-load .venvs/test/bin/python -m pytest -q -n 8 -m processes --count 50 $(ARGS)

bench: .venvs/bench/ready
	.venvs/bench/bin/python -m benchmarks $(ARGS)

bench-wide bench-features bench-classes: bench-%: .venvs/bench/ready
	.venvs/bench/bin/python -m benchmarks.$* $(ARGS)

bench-layouts: .venvs/test/ready
	.venvs/test/bin/python -m benchmarks.layouts $(ARGS)

bench-libraries: .venvs/integration/ready
	.venvs/integration/bin/python -m benchmarks.libraries $(ARGS)

bench-ray: .venvs/bench/ready
	tools/loopback-only .venvs/bench/bin/python -m benchmarks.remote $(ARGS)

clean:
	rm -rf .venvs build dist site *.egg-info

.venvs/oldest/ready: pyproject.toml
	$(PYTHON) -m venv .venvs/oldest
	.venvs/oldest/bin/pip install --quiet --editable ".[test]" \
		"numpy==$$(sed -n 's/.*"numpy>=\([0-9.]*\)".*/\1/p' pyproject.toml).*"
	touch $@

.venvs/3.14/ready: pyproject.toml
	micromamba create --quiet --yes --prefix "$(CURDIR)/.venvs/3.14" --channel conda-forge python=3.14 pip
	.venvs/3.14/bin/python -m pip install --quiet --editable ".[test]"
	touch $@

# With GNU's OpenMP: under LLVM's, torch's own workers leave names in /dev/shm, which fails our tests.
.venvs/torch-2.6/ready: pyproject.toml
	micromamba create --quiet --yes --prefix "$(CURDIR)/.venvs/torch-2.6" --channel conda-forge python=3.11 pip pytorch-cpu=2.6 \
		"_openmp_mutex=*=*gnu"
	.venvs/torch-2.6/bin/python -m pip install --quiet --editable ".[test]" accelerate==1.12.0 datasets==3.2.0 torchdata
	touch $@

.PRECIOUS: .venvs/%/ready
.venvs/%/ready: pyproject.toml
	$(PYTHON) -m venv .venvs/$*
	.venvs/$*/bin/pip install --quiet --editable ".[$*]"
	touch $@
