# `make run` serves the demo, and `make test` runs every check. Both first install what they need.
PYTHON ?= python3
BIN := .venv/bin
UV := .tools/bin/uv
INSTALL := $(UV) pip install --python $(BIN)/python --compile-bytecode --constraint constraints.txt
SUDO := $(if $(filter 0,$(shell id -u)),,sudo)
export PATH := $(PATH):/usr/sbin

.PHONY: run test quick chaos gpu lint lock nats

run: .venv/run.done nats
	exec $(BIN)/stagemesh serve demo $(ARGS)

test: lint quick .reference/done
	GOMP_SPINCOUNT=1000 $(BIN)/pytest -m "slow and not timed" --numprocesses 2 --dist loadgroup $(ARGS)

# These mostly wait, so more of them run at once than there are cores.
quick: .venv/test.done nats
	$(BIN)/pytest -m "not slow and not timed" --numprocesses 4 --dist worksteal $(ARGS)

chaos: .venv/test.done nats
	$(BIN)/pytest -m timed --capture no $(ARGS)

gpu: .venv/test.done nats
	$(BIN)/python benchmarks/gpu.py $(ARGS)

lint: .venv/test.done
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

lock: $(UV)
	$(UV) pip compile pyproject.toml --all-extras --group dev --universal --python-version 3.11 \
		--no-header --no-annotate --quiet --output-file constraints.txt
	(echo qwen-tts; grep '^torch==' constraints.txt) | $(UV) pip compile - --python-version 3.11 \
		--no-header --no-annotate --quiet --output-file tests/reference.txt

nats:
	@command -v nats-server >/dev/null || \
	if command -v apt-get >/dev/null; then $(SUDO) apt-get update && $(SUDO) apt-get install -y nats-server; \
	elif command -v brew >/dev/null; then brew install nats-server; \
	else echo "Install nats-server: https://github.com/nats-io/nats-server/releases" >&2; exit 1; fi

$(UV):
	$(PYTHON) -m venv .tools
	.tools/bin/pip install --quiet uv

$(BIN)/python: | $(UV)
	$(UV) venv --python $(PYTHON) .venv

.venv/run.done: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable ".[all]"
	touch $@

.venv/test.done: pyproject.toml constraints.txt tests/plugin/pyproject.toml | $(BIN)/python
	$(INSTALL) --editable ".[all,vllm]" --group dev --editable tests/plugin
	touch $@ .venv/run.done

# Qwen3-TTS's reference pins an older transformers, so the tests run it in an environment of its own.
.reference/done: tests/reference.txt | $(UV)
	$(UV) venv --allow-existing --python $(PYTHON) .reference
	$(UV) pip sync --python .reference/bin/python --compile-bytecode tests/reference.txt
	touch $@
