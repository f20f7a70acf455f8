BIN := .venv/bin
# uv finds or downloads the Python in .python-version. If it is not on PATH, it is installed in .uv.
UV := $(or $(shell command -v uv),.uv/bin/uv)
INSTALL := $(UV) pip install --quiet --compile-bytecode --python $(BIN)/python
# fla's kernels apply wherever there is an NVIDIA GPU.
GPU := $(shell nvidia-smi -L >/dev/null 2>&1 && echo '[gpu]')
# tests/conftest.py groups and orders the tests. WORKERS=0 runs them in one process.
WORKERS := 2
PYTEST := $(BIN)/pytest -n $(WORKERS) --dist loadgroup --no-loadscope-reorder

.PHONY: serve test quick lint bench gpu-check

serve: .venv/installed
	@$(BIN)/compass serve --config serve_config.yaml $(ARGS)

test: .venv/installed-dev
	$(PYTEST) $(ARGS)

quick: .venv/installed-dev
	$(PYTEST) -m 'not slow' $(ARGS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/installed-peers
	$(BIN)/python -m benchmarks.speed $(ARGS)

gpu-check: .venv/installed-peers
	$(BIN)/python -m benchmarks.gpu_check $(ARGS)

.uv/bin/uv:
	python3 -m venv .uv
	.uv/bin/pip install --quiet uv

# A changed .python-version replaces the environment.
.venv/created: .python-version | $(UV)
	$(UV) venv --quiet --clear .venv
	touch $@

.venv/installed: .venv/created pyproject.toml constraints.txt
	$(INSTALL) -c constraints.txt -e '.$(GPU)'
	touch $@

.venv/installed-dev: .venv/installed
	$(INSTALL) -c constraints.txt -e '.[dev]'
	@# The tests compare prompts with these, and need none of their dependencies.
	$(INSTALL) --no-deps onejev==0.1.1 mlx-decision==1.0.0
	touch $@

.venv/installed-peers: .venv/installed-dev
	$(INSTALL) -c constraints.txt gguf
	$(INSTALL) --no-deps decider-ai==1.10.0 flide==0.1.4
	@# Flide needs an older fla than Compass does, so that goes into a separate directory.
	$(INSTALL) --no-deps --target .venv/flide-fla fla-core==0.5.2
	touch $@
