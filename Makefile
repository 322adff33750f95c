PYTHON ?= python3
VENV := .venv
BIN := $(CURDIR)/$(VENV)/bin
UV := $(CURDIR)/build/uv/bin/uv

.PHONY: demo install test full-test lint check-wheel

demo: install
	rm -rf build/demo && mkdir -p build/demo
	cd build/demo && $(BIN)/adapterkit new MyEditPipeline && $(BIN)/adapterkit verify && $(BIN)/adapterkit train

install: $(VENV)/installed

# UniRL needs Python 3.12 or 3.13, so take one of those if the machine has it.
$(VENV)/installed: pyproject.toml constraints.txt adapterkit/__init__.py
	$(PYTHON) -m venv build/uv && build/uv/bin/python -m pip install --quiet uv
	test -d $(VENV) || $(UV) venv --python "$$(.ci/find-python $(PYTHON))" $(VENV)
	$(UV) pip install --python $(VENV) --compile-bytecode --constraints constraints.txt --editable '.[vllm,unirl,dev]'
	touch $@

test: install
	$(BIN)/pytest --numprocesses auto --dist worksteal

full-test: install test-engine-0.28 test-engine-0.30
	$(BIN)/pytest --numprocesses auto --dist worksteal --full

# The main job and the engine's tests on another vLLM-Omni release, in an environment of its own.
ENGINE_TESTS := tests/hosts/test_engine.py tests/hosts/test_vllm.py
test-engine-0.30: ENGINE_TESTS += tests/scaffold/test_matrix.py
test-engine-%: install
	test -d build/engine-$* || $(UV) venv --python $(BIN)/python build/engine-$*
	$(UV) pip install --python build/engine-$* --compile-bytecode --editable . vllm==$*.0 vllm-omni==$*.0 pytest-xdist
	.ci/check-wheel $(UV) $(CURDIR)/build/engine-$*/bin/python
	build/engine-$*/bin/pytest --numprocesses auto --dist worksteal --full $(ENGINE_TESTS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

check-wheel: install
	.ci/check-wheel $(UV) $(BIN)/python
