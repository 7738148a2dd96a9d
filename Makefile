PYTHON ?= python3
BIN := .venv/bin
PYTEST := -m pytest --numprocesses 2 --dist loadfile -rfEs

.PHONY: install demo test floors lint parity bench gpu

install: .venv/installed

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

.venv/installed-dev: .venv/installed
	$(BIN)/python -m pip install --quiet --editable '.[dev,ray]'
	touch $@

demo: .venv/installed
	$(BIN)/soto search "a photo of a red car left of a blue dog"

# TEST=--everything adds the tests that download models, and fails those that lack a font, a browser or a file.
test: .venv/installed-dev
	OMP_NUM_THREADS=1 $(BIN)/python $(PYTEST) $(TEST)

.venv-floors/installed: pyproject.toml
	$(PYTHON) -m venv --clear .venv-floors
	.venv-floors/bin/python -m pip install --quiet uv
	.venv-floors/bin/uv pip install --quiet --python .venv-floors --resolution lowest-direct --editable '.[dev,ray]'
	touch $@

# The tests, with each dependency at the oldest release that pyproject.toml allows.
floors: .venv-floors/installed
	OMP_NUM_THREADS=1 .venv-floors/bin/python $(PYTEST) $(TEST)

# mypy finds packages by folder name, and two of ours install under other names.
lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	mkdir -p .mypy_path
	ln -sfn ../agents .mypy_path/soto_agents
	ln -sfn ../configs .mypy_path/soto_configs
	$(BIN)/mypy

.venv-parity/installed: parity/requirements.txt
	$(PYTHON) -m venv .venv-parity
	.venv-parity/bin/python -m pip install --quiet --requirement $<
	touch $@

parity: .venv/installed .venv-parity/installed
	$(BIN)/python parity/image_reward.py --python .venv-parity/bin/python

# For example: make bench BENCH="--reference-python ../search-over-tokens/.venv/bin/python"
bench: .venv/installed
	$(BIN)/python -m benchmarks $(BENCH)

# The CUDA tests, `sprites` against the CPU, and full-size timings on random weights. It downloads no model.
gpu: .venv/installed-dev
	$(BIN)/python -m benchmarks.gpu $(GPU)
