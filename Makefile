PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INPUTS := pyproject.toml setup.py native/_build.py $(wildcard native/include/* native/src/*/*)

.PHONY: demo test test-slow test-long jax-pairs churn finetune chaos kubernetes fuzz races lint wheel clean
.PHONY: nvidia versions versions-oldest versions-newest gpu-wheels test-gpu

demo: $(VENV)/.demo
	$(BIN)/kungfu-run -q -np 4 $(BIN)/python examples/digits.py

test: $(VENV)/.test
	$(BIN)/pytest --numprocesses 2 --dist loadfile -m "not slow" $(ARGS)

test-slow: $(VENV)/.test
	$(BIN)/pytest --numprocesses 2 --dist loadfile -m "slow and not long" $(ARGS)

test-long: $(VENV)/.test
	$(BIN)/pytest --numprocesses 2 --dist loadfile -m long $(ARGS)

# For a GPU machine with no network: `make gpu-wheels FOR_PYTHON=3.12` elsewhere, carry WHEELS over,
# and there `make test-gpu`, with the PYTHON that has a CUDA build of torch.
WHEELS ?= build/gpu-wheels
# One for each PYTHON, so that naming another takes effect.
GPU_VENV := .venv-gpu/$(firstword $(shell command -v $(PYTHON) | cksum))
GPU_INSTALL = $(GPU_VENV)/bin/python "$$(ls $(WHEELS)/pip-*.whl | tail -1)/pip" install --quiet --no-index
GPU_PACKAGES = "pytest>=8" pytest-asyncio pytest-timeout $$($(PYTHON) -c 'import tomllib; \
	p = tomllib.load(open("pyproject.toml", "rb")); \
	print(*p["build-system"]["requires"], *p["project"]["dependencies"])')
SOURCES := README.md pyproject.toml setup.py api bench cli cluster collective native transport

gpu-wheels:
	$(PYTHON) -m pip download --quiet --only-binary :all: --dest $(WHEELS) \
		$(if $(FOR_PYTHON),--python-version $(FOR_PYTHON)) $(ARGS) pip $(GPU_PACKAGES)
	du -sh $(WHEELS)

# Only files with GPU tests are imported, and none of the machine's own pytest plugins.
test-gpu: $(GPU_VENV)/.installed
	PYTHONPATH=tests PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 $(GPU_VENV)/bin/python -P -m pytest -m gpu \
		-p pytest_asyncio.plugin -p pytest_timeout -p support.require_gpu \
		--continue-on-collection-errors $(ARGS) \
		$$(grep -rlE --include='test_*.py' 'mark\.gpu|support\.gpus import.*on_both' tests | sort)

# It sees PYTHON's packages behind its own, which --system-site-packages would not do for a venv's.
# A copy of the source is built, so that the checkout's own build stays as it is.
$(GPU_VENV)/.installed: $(INPUTS) $(shell find $(SOURCES) -name '*.py')
	@ls $(WHEELS)/pip-*.whl > /dev/null || { echo 'Run `make gpu-wheels` first.'; exit 1; }
	$(PYTHON) -c 'import torch'
	$(PYTHON) -m venv --clear --without-pip $(GPU_VENV)
	$(PYTHON) -P -c 'import sys; print(*sys.path, sep="\n")' \
		> "$$(echo $(GPU_VENV)/lib/python*/site-packages)/machine.pth"
	$(GPU_INSTALL) --find-links $(WHEELS) $(GPU_PACKAGES)
	mkdir $(GPU_VENV)/source && cp -r $(SOURCES) $(GPU_VENV)/source
	$(GPU_INSTALL) --no-build-isolation --no-deps --ignore-installed $(GPU_VENV)/source
	touch $@

jax-pairs: $(VENV)/.test
	KUNGFU_TEST_ON_JAX=option_pairs $(BIN)/pytest tests/api/tensorflow -k test_on_jax $(ARGS)

churn: $(VENV)/.test
	PYTHONPATH=tests $(BIN)/python -m support.churn $(ARGS)

finetune: $(VENV)/.test
	PYTHONPATH=tests $(BIN)/python -m support.finetune

chaos: $(VENV)/.test
	PYTHONPATH=tests $(BIN)/python -m support.chaos $(ARGS)

kubernetes: $(VENV)/.test
	PYTHONPATH=tests $(BIN)/python -m support.kubernetes

fuzz: $(VENV)/.test $(VENV)/.fuzz
	PYTHONPATH=tests $(BIN)/python -m support.fuzz $(ARGS)
	VENV=$(VENV) .ci/sanitize --fuzz $(ARGS)

# The engine, mailboxes and links under ThreadSanitizer, which may not start with random addresses.
races: build/races
	$$(setarch -R true 2>/dev/null && echo setarch -R) build/races $(ARGS)

# Fences only order wake-ups and the journal, so it does not matter that the sanitizer ignores them.
build/races: $(wildcard native/include/* native/src/*/* tests/native/races/*)
	mkdir -p build
	$(CC) -std=gnu11 -O1 -g -Wall -Wextra -Werror -Wno-tsan -fsanitize=thread -D_GNU_SOURCE \
		-Inative/include -Inative/src -Wl,--wrap=mmap,--wrap=mremap,--wrap=munmap -o $@ \
		$(filter-out native/src/python/%,$(filter %.c,$^)) -ldl -lpthread

# NVIDIA's headers and libraries, for tests/native/test_nvidia_headers.py. They stay out of the
# environment, where KungFu would find and load them.
nvidia: build/nvidia/.installed

build/nvidia/.installed:
	$(PYTHON) -m pip install --quiet --no-deps --upgrade --only-binary :all: --target $(@D) \
		nvidia-cuda-runtime-cu12 "nvidia-cuda-runtime==13.*" "nvidia-cuda-crt==13.*" \
		"nvidia-nccl-cu13==2.*"
	touch $@

# The oldest and the newest releases that pyproject.toml accepts. Each PyTorch takes 5 GB, or much
# less with UV_TORCH_BACKEND=cpu.
versions: versions-oldest versions-newest

RESOLUTION_oldest := lowest-direct
RESOLUTION_newest := highest
VERSION_TESTS := tests/transport/arrays tests/api/core/test_messages.py \
	tests/api/torch/test_optimizer.py tests/api/torch/test_front_end.py \
	tests/api/torch/test_broadcast.py tests/api/elastic/snapshots tests/api/elastic/test_torch.py

versions-oldest versions-newest: versions-%:
	$(PYTHON) -m venv .venv-$*
	.venv-$*/bin/pip install --quiet uv hypothesis pytest pytest-asyncio pytest-timeout
	.venv-$*/bin/uv pip install --python .venv-$* --upgrade --resolution $(RESOLUTION_$*) \
		--editable ".[torch]"
	.venv-$*/bin/pytest tests/api/backend $(ARGS)
	.venv-$*/bin/pytest -m "not slow" $(VERSION_TESTS) $(ARGS)

# mypy cannot follow the mapping of folders to packages, so it reads a tree of links.
lint: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf build/typing && mkdir -p build/typing/kungfu
	ln -sr api/* native transport collective cluster cli bench build/typing/kungfu
	$(BIN)/mypy

# It needs a glibc as new as this machine's. The workflow in .github builds for older ones.
wheel: build/wheel-tools/.installed
	rm -rf dist build/wheel
	build/wheel-tools/bin/python -m build --quiet --outdir build/wheel
	PATH="$(CURDIR)/build/wheel-tools/bin:$$PATH" auditwheel repair --strip -w dist build/wheel/*.whl

build/wheel-tools/.installed:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet auditwheel "build>=1.4" patchelf
	touch $@

clean:
	rm -rf build dist *.egg-info native/*.so $(VENV) .venv-oldest .venv-newest .venv-gpu

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.demo $(VENV)/.test $(VENV)/.fuzz: $(VENV)/.%: $(INPUTS) | $(BIN)/pip
	$(BIN)/pip install --quiet --editable ".[$*]"
	touch $@ $(if $(filter test,$*),$(VENV)/.demo)
