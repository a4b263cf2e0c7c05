PYTHON ?= python3
BIN := .venv/bin
WITHOUT_A_GPU := tests/kernels/test_without_a_gpu.py

.PHONY: demo test test-kernels test-trainers gate lint bench sanitize

demo: .venv/installed
	$(BIN)/python -m recipes.grpo

test: .venv/installed
	$(BIN)/python -m pytest -n auto --dist loadfile --no-loadscope-reorder \
		--ignore $(WITHOUT_A_GPU) $(ARGS)

test-kernels: .venv/installed
	$(BIN)/python -m pytest -n 2 --dist worksteal $(WITHOUT_A_GPU) $(ARGS)

# Other projects' code runs in a network namespace that has only loopback.
OFFLINE := unshare --map-root-user --net sh -c 'ip link set lo up && exec "$$@"' sh
test-trainers: .venv-verl/installed .venv-clients/installed
	$(OFFLINE) .venv-verl/bin/python -m pytest tests/trainers/verl $(ARGS)
	$(OFFLINE) .venv-clients/bin/python -m pytest tests/trainers/clients

# A PYTHON given on the command line runs the gate as it is, with nothing installed. Only files that
# have the marker are collected, so the extras may be missing.
ifeq ($(origin PYTHON),command line)
gate: GATE_PYTHON := $(PYTHON)
else
gate: GATE_PYTHON := $(BIN)/python
gate: .venv/installed
endif
gate:
	OMP_NUM_THREADS=1 $(GATE_PYTHON) -m pytest -p tests.golden.no_skips -m 'gate and gpu' \
		-n $$(getconf _NPROCESSORS_ONLN) --maxprocesses 16 --dist worksteal $(ARGS) \
		$$(grep -rlE --include='test_*.py' 'pytest\.mark\.gate' tests | sort)

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

bench: .venv/installed
	$(BIN)/python -m rollout bench $(ARGS)

# Without torch's allocator a read past a tensor's end is seen, but no graph can be captured.
# The tests that need one are left out, and so are the large shapes.
UNSANITIZED := cuda-float16 or cuda-float32 or billion or any_split or any_batch or the_batch \
	or cublas or draws_fit or fewer or overlapping
sanitize: .venv/installed
	PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool memcheck --error-exitcode 1 \
		$(BIN)/python -m pytest tests/kernels -m gpu -k 'not ($(UNSANITIZED))'

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[test,lint]'
	touch $@

.venv-%/installed: tests/trainers/%/requirements.txt pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --requirement $<
	touch $@
