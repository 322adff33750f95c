PYTHON ?= python3
VENV := .venv
BIN := $(CURDIR)/$(VENV)/bin

.PHONY: demo install test full-test lint check-wheel

demo: install
	rm -rf build/demo && mkdir -p build/demo
	cd build/demo && $(BIN)/adapterkit new MyEditPipeline && $(BIN)/adapterkit verify && $(BIN)/adapterkit train

install: $(VENV)/installed

# UniRL needs Python 3.12 or 3.13, so take one of those if the machine has it.
$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv build/uv && build/uv/bin/python -m pip install --quiet uv
	test -d $(VENV) || build/uv/bin/uv venv --python "$$(.ci/find-python $(PYTHON))" $(VENV)
	build/uv/bin/uv pip install --python $(VENV) --compile-bytecode --constraints constraints.txt --editable '.[vllm,unirl,dev]'
	touch $@

test: install
	$(BIN)/pytest --numprocesses auto --dist worksteal

full-test: install
	$(BIN)/pytest --numprocesses auto --dist worksteal --full

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

check-wheel: install
	.ci/check-wheel $(CURDIR)/build/uv/bin/uv $(BIN)/python
