PYTHON ?= $(firstword $(shell for p in python3 python3.13 python3.12 python3.11; do \
	$$p -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && echo $$p; done))
BIN := .venv/bin
READY := .venv/.installed
# A file's tests share its processes, so one pytest process takes a whole file.
IN_PARALLEL := -n 2 --dist loadfile
NEED_IP := command -v ip >/dev/null || { apt-get update -qq && apt-get install -qq --yes iproute2; }
NEED_CHROMIUM := { command -v "$${CHROMIUM:-chromium}" && command -v curl; } >/dev/null || \
	{ apt-get update -qq && apt-get install -qq --no-install-recommends chromium curl >/dev/null; }
NEED_POSTGRES := { command -v initdb || ls /usr/lib/postgresql/*/bin/initdb; } >/dev/null 2>&1 || \
	{ apt-get update -qq && DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends postgresql >/dev/null; }

.PHONY: install run lint format stubs docs matrix bench soak test test-cuda
.PHONY: test-faults test-clients test-interop test-browser test-machines test-compose test-cuda-image test-install
.PHONY: test-release test-lowest test-deploy test-converter test-kernels gpu-report install-programs

install: $(READY)

$(READY): pyproject.toml constraints.txt
	@test -n "$(PYTHON)" || { echo "Petalgate needs Python 3.11 or newer: make PYTHON=/path/to/python" >&2; exit 1; }
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	sh scripts/install_torch.sh .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[worker,nf4,postgres,bench,dev$$(nvidia-smi -L >/dev/null 2>&1 && echo ,cuda)]"
	@touch $@

run: $(READY)
	@exec $(BIN)/petalgate up $(ARGS)

test: $(READY)
	$(NEED_POSTGRES)
	$(BIN)/pytest $(IN_PARALLEL) $(ARGS)

test-cuda: $(READY)
	$(BIN)/pytest tests/kernels $(ARGS)
	$(BIN)/pytest --device cuda tests/e2e tests/workers/model/test_runner.py $(ARGS)

test-kernels: .venv-kernels/.installed
	.venv-kernels/bin/pytest -n 2 tests/kernels $(ARGS)

# Holds only what `make gpu-report` says it needs. Triton 3.6's interpreter fails with NumPy 2.4.
.venv-kernels/.installed: benchmarks/gpu/requirements.txt | $(READY)
	rm -rf .venv-kernels
	$(PYTHON) -m venv .venv-kernels
	sh scripts/install_torch.sh .venv-kernels .venv
	.venv-kernels/bin/python -m pip install --quiet transformers==5.17.0 triton==3.6.0 'numpy<2.4'
	.venv-kernels/bin/python -m pip install --quiet --no-deps -r $<
	@touch $@

# Installs nothing. Without .venv it runs on the machine's own Python.
gpu-report:
	PYTHONPATH="workers:common:proto$${PYTHONPATH:+:$$PYTHONPATH}" \
		$(or $(REPORT_PYTHON),$(wildcard $(BIN)/python),$(PYTHON)) -m benchmarks.gpu $(ARGS)

test-faults: $(READY)
	$(NEED_POSTGRES)
	$(NEED_IP)
	$(BIN)/pytest $(IN_PARALLEL) tests/faults $(ARGS)

test-clients: $(READY) .venv-clients/.installed .venv-pooling/.installed
	$(BIN)/pytest tests/clients $(ARGS)

.venv-clients/.installed: tests/clients/requirements.txt tests/clients/package.json
	test -x .venv-clients/bin/pip || $(PYTHON) -m venv .venv-clients
	sh scripts/install_torch.sh .venv-clients .venv
	.venv-clients/bin/python -m pip install --quiet -r tests/clients/requirements.txt
	cp tests/clients/package.json .venv-clients/
	npm install --prefix .venv-clients --ignore-scripts --no-audit --no-fund --silent
	@touch $@

.venv-pooling/.installed: tests/clients/pooling_requirements.txt | $(READY)
	rm -rf .venv-pooling
	$(BIN)/python -m pip install --quiet --no-deps --target .venv-pooling -r $<
	@touch $@

test-interop: $(READY) .venv-stock/.installed
	$(BIN)/pytest $(IN_PARALLEL) tests/interop $(ARGS)

test-browser: $(READY)
	$(NEED_CHROMIUM)
	$(BIN)/pytest tests/browser $(ARGS)

test-converter: $(READY) .venv-converter/.installed
	$(BIN)/pytest tests/converter $(ARGS)

# llama.cpp's converter and two of its real vocabularies. Nothing is built.
.venv-converter/.installed: scripts/unpack_llama_cpp.sh
	rm -rf .venv-converter
	PYTHON=$(PYTHON) sh scripts/unpack_llama_cpp.sh .venv-converter convert_hf_to_gguf.py conversion gguf-py \
		$(foreach name,gemma-4 qwen35,$(addprefix models/ggml-vocab-$(name),.gguf .gguf.inp .gguf.out))
	@touch $@

test-install: $(READY)
	$(BIN)/pytest tests/install $(ARGS)

test-release: $(READY)
	$(BIN)/pytest -n 2 tests/release $(ARGS)

# Each folder holds the oldest libraries that pyproject.toml allows, and hides those of .venv.
test-lowest: $(READY) .venv-lowest/.installed
	$(NEED_POSTGRES)
	PYTHONPATH="$(CURDIR)/.venv-lowest/gateway" $(BIN)/pytest $(LOWEST_GATEWAY_TESTS) $(ARGS)
	PYTHONPATH="$(CURDIR)/.venv-lowest/model" $(BIN)/pytest $(LOWEST_MODEL_TESTS) $(ARGS)

LOWEST_GATEWAY_TESTS := $(addprefix tests/app/,api auth cli cluster console server)
LOWEST_MODEL_TESTS := tests/workers/model/test_runner.py tests/workers/model/loading tests/workers/tokenization tests/e2e/test_families.py

.venv-lowest/.installed: pyproject.toml | $(READY)
	rm -rf .venv-lowest
	$(BIN)/python -m pip install --quiet --no-warn-conflicts --target .venv-lowest/gateway \
		$$($(BIN)/python docker/requirements.py | sed 's/>=/==/')
	$(BIN)/python -m pip install --quiet --no-warn-conflicts --target .venv-lowest/model \
		$$($(BIN)/python docker/requirements.py worker | sed -n 's/^transformers>=/transformers==/p')
	@touch $@

# Needs root, for network namespaces.
test-machines: $(READY)
	$(NEED_IP)
	$(BIN)/pytest tests/machines $(ARGS)

# What test-compose does without building an image.
test-deploy: $(READY)
	$(NEED_POSTGRES)
	sh scripts/install_compose_tools.sh --no-engine
	$(BIN)/pytest tests/compose --ignore tests/compose/test_compose.py $(ARGS)

test-compose: $(READY)
	$(NEED_POSTGRES)
	sh scripts/install_compose_tools.sh
	$(BIN)/pytest $(IN_PARALLEL) tests/compose $(ARGS)

test-cuda-image: $(READY)
	sh scripts/install_compose_tools.sh
	$(BIN)/pytest tests/compose/cuda_image.py $(ARGS)

# The programs that the tests need beside Python's packages, at one go: apt installs for one caller at a time.
install-programs:
	$(NEED_POSTGRES)
	$(NEED_IP)
	$(NEED_CHROMIUM)
	sh scripts/install_compose_tools.sh --no-engine

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	@$(BIN)/python scripts/describe_options.py | diff docs/options.md - || \
	{ echo "docs/options.md does not match the settings: run make docs" >&2; exit 1; }
	@fresh=$$(mktemp -d) && trap 'rm -r "$$fresh"' EXIT && \
	PATH="$(CURDIR)/$(BIN):$$PATH" sh scripts/generate_stubs.sh "$$fresh" && \
	diff -r -x '*.proto' -x '__*' "$$fresh/petalgate_proto/v1" proto/petalgate_proto/v1 || \
	{ echo "The stubs do not match the .proto files: run make stubs" >&2; exit 1; }

format: $(READY)
	$(BIN)/ruff check --fix-only --quiet .
	$(BIN)/ruff format --quiet .

docs: $(READY)
	$(BIN)/python scripts/describe_options.py > docs/options.md

matrix: $(READY)
	$(BIN)/python -m scripts.support_matrix > .venv/types.md
	mv .venv/types.md docs/types.md

stubs: $(READY)
	PATH="$(CURDIR)/$(BIN):$$PATH" sh scripts/generate_stubs.sh proto

.venv-stock/.installed: benchmarks/stock/requirements.txt benchmarks/stock/overridden.txt
	test -x .venv-stock/bin/pip || $(PYTHON) -m venv .venv-stock
	sh scripts/install_torch.sh .venv-stock .venv
	.venv-stock/bin/python -m pip install --quiet -r benchmarks/stock/requirements.txt
	.venv-stock/bin/python -m pip install --quiet --no-deps -r benchmarks/stock/overridden.txt
	@touch $@

.venv-llama/build/bin/llama-server:
	PYTHON=$(PYTHON) sh scripts/build_llama_cpp.sh .venv-llama

.venv-peers/.installed: benchmarks/peers/requirements.txt
	test -x .venv-peers/bin/pip || $(PYTHON) -m venv .venv-peers
	.venv-peers/bin/python -m pip install --quiet -r benchmarks/peers/requirements.txt
	@touch $@

# The section `load` compares Petalgate with itself, and `pooling` only with sentence-transformers.
PEERS := .venv-stock/.installed .venv-peers/.installed .venv-llama/build/bin/llama-server
bench: $(READY) $(if $(filter-out load pooling,$(or $(ARGS),all)),$(PEERS)) \
		$(if $(filter pooling,$(or $(ARGS),pooling)),.venv-pooling/.installed)
	$(NEED_POSTGRES)
	$(BIN)/python -m benchmarks $(ARGS)

soak: $(READY)
	$(NEED_POSTGRES)
	$(BIN)/python -m benchmarks.soak $(ARGS)
