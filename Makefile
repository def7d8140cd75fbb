# `make run` serves the demo, and `make test` runs the checks. Both first install what they need.
PYTHON_VERSION := $(shell cat .python-version)
PYTHON ?= python$(PYTHON_VERSION)
BIN := .venv/bin
UV := .tools/bin/uv
INSTALL := $(UV) pip install --python $(BIN)/python --compile-bytecode --constraint constraints.txt
SUDO := $(if $(filter 0,$(shell id -u)),,sudo)
CONTAINERS := .tools/containers
SLOW := slow and not thorough
export PATH := $(CURDIR)/.tools/deploy/bin:$(PATH):/usr/sbin

.PHONY: run test test-all quick chaos containers gpu lint lock nats deploy-tools browser

run: .venv/run.done nats
	exec $(BIN)/stagemesh serve demo $(ARGS)

test: lint quick deploy-tools browser .reference/done .clients/done
	GOMP_SPINCOUNT=1000 $(BIN)/pytest -m "$(SLOW) and not timed and not containers" --numprocesses 2 --dist loadgroup $(ARGS)

test-all: SLOW := slow
test-all: test

# These mostly wait, so more of them run at once than there are cores.
quick: .venv/test.done nats
	$(BIN)/python -m compileall -q shared gateway workers tests
	$(BIN)/pytest -m "not slow and not timed and not containers" --numprocesses 4 --dist worksteal $(ARGS)

chaos: .venv/test.done nats
	$(BIN)/pytest -m timed --capture no $(ARGS)

# The compose file on a real Docker engine, in a network namespace of its own. It needs root, Debian and micromamba.
containers: .venv/test.done deploy-tools $(CONTAINERS)/base.tar $(CONTAINERS)/wheels.done $(CONTAINERS)/models.done
	unshare --net sh -c 'ip link set lo up && exec $(BIN)/pytest -m containers --capture no $(ARGS)'

gpu: .venv/test.done nats
	$(BIN)/python benchmarks/gpu.py $(ARGS)

lint: .venv/test.done
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

lock: $(UV)
	$(UV) pip compile pyproject.toml --all-extras --group dev --universal --python-version $(PYTHON_VERSION) --upgrade \
		--no-header --no-annotate --quiet --output-file constraints.txt
	(echo qwen-tts; grep '^torch==' constraints.txt) | $(UV) pip compile - --python-version $(PYTHON_VERSION) --upgrade \
		--no-header --no-annotate --quiet --output-file tests/reference.txt
	printf 'litellm\nlivekit-plugins-openai\n' | $(UV) pip compile - --python-version $(PYTHON_VERSION) --upgrade \
		--no-header --no-annotate --quiet --output-file tests/clients/requirements.txt

nats:
	@command -v nats-server >/dev/null || \
	if command -v apt-get >/dev/null; then $(SUDO) apt-get update && $(SUDO) apt-get install -y nats-server; \
	elif command -v brew >/dev/null; then brew install nats-server; \
	else echo "Install nats-server: https://github.com/nats-io/nats-server/releases" >&2; exit 1; fi

deploy-tools:
	@(command -v helm && (command -v docker-compose || docker compose version)) >/dev/null 2>&1 || \
	if command -v micromamba >/dev/null; then \
		micromamba create --quiet --yes --prefix $(CURDIR)/.tools/deploy -c conda-forge docker-compose kubernetes-helm; \
	else echo "Install helm and Docker's compose plug-in, or micromamba to have them installed" >&2; exit 1; fi

browser:
	@command -v chromium >/dev/null || \
	if command -v apt-get >/dev/null; then $(SUDO) apt-get update -qq && $(SUDO) apt-get install -qq -y \
		--no-install-recommends chromium fonts-dejavu-core; \
	else echo "Install chromium" >&2; exit 1; fi

# That engine reaches no registry, so these stand in for the base images, PyPI and the hub.
$(CONTAINERS)/base.tar: | $(UV)
	command -v dockerd >/dev/null || (apt-get update && apt-get install -y --no-install-recommends docker.io)
	apt-get install -y --no-install-recommends iptables iproute2 debootstrap
	mkdir -p $(CONTAINERS)
	debootstrap --variant=minbase --include=g++,nats-server,wget bookworm $(CONTAINERS)/root
	micromamba create --quiet --yes --prefix $(CURDIR)/$(CONTAINERS)/python -c conda-forge python=$(PYTHON_VERSION)
	cp -a $(CONTAINERS)/python/. $(CONTAINERS)/root/usr/local && rm -rf $(CONTAINERS)/python
	tar -C $(CONTAINERS)/root -cf $@ . && rm -rf $(CONTAINERS)/root

$(CONTAINERS)/wheels.done: pyproject.toml constraints.txt | $(UV)
	.tools/bin/pip wheel --quiet --wheel-dir $(basename $@) --constraint constraints.txt ".[all]" setuptools
	rm $(basename $@)/stagemesh-*.whl && touch $@

$(CONTAINERS)/models.done: | .venv/test.done
	HF_HOME=$(basename $@) $(BIN)/python -c 'from stagemesh.targets import *; \
		[Checkpoint(stage.model, stage.revision).download() for stage in resolve("demo").stages.values()]'
	touch $@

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

# Other projects' clients, apart from our own dependencies.
.clients/done: tests/clients/requirements.txt tests/clients/package.json | $(UV)
	$(UV) venv --allow-existing --python $(PYTHON) .clients
	$(UV) pip sync --quiet --python .clients/bin/python tests/clients/requirements.txt
	cp tests/clients/package.json .clients && npm install --loglevel error --engine-strict --no-package-lock --ignore-scripts --prefix .clients
	touch $@
