PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INPUTS := pyproject.toml setup.py native/_build.py $(wildcard native/include/* native/src/*/*)

.PHONY: demo test churn fuzz lint clean

demo: $(VENV)/.demo
	$(BIN)/kungfu-run -q -np 4 $(BIN)/python examples/digits.py

test: $(VENV)/.test
	$(BIN)/pytest --numprocesses 2 --dist loadfile $(ARGS)

churn: $(VENV)/.test
	PYTHONPATH=tests $(BIN)/python -m support.churn $(ARGS)

fuzz: $(VENV)/.test $(VENV)/.fuzz
	PYTHONPATH=tests $(BIN)/python -m support.fuzz $(ARGS)
	VENV=$(VENV) .ci/sanitize --fuzz $(ARGS)

# mypy cannot follow the mapping of folders to packages, so it reads a tree of links.
lint: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf build/typing && mkdir -p build/typing/kungfu
	ln -sr api/* native transport collective cluster cli bench build/typing/kungfu
	$(BIN)/mypy

clean:
	rm -rf build dist *.egg-info native/*.so $(VENV)

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.demo $(VENV)/.test $(VENV)/.fuzz: $(VENV)/.%: $(INPUTS) | $(BIN)/pip
	$(BIN)/pip install --quiet --editable ".[$*]"
	touch $@ $(if $(filter test,$*),$(VENV)/.demo)
