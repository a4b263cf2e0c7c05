PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint bench sanitize

demo: .venv/installed
	$(BIN)/python -m recipes.grpo

test: .venv/installed
	$(BIN)/python -m pytest -n auto --dist loadfile --no-loadscope-reorder $(ARGS)

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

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
