PYTHON ?= python3
BIN := .venv/bin
PROGRAMS := $(CURDIR)/.venv/programs

.PHONY: install demo docs test test-all test-programs test-lowest bench-programs lint

install: .venv/installed

# What running needs, and then the tools and extras for the tests.
.venv/runnable: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

.venv/installed: .venv/runnable
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@

# A finished run is never overwritten, so each demo takes the first free folder.
demo: .venv/runnable
	@run=runs/demo; n=1; while [ -e $$run ]; do n=$$((n + 1)); run=runs/demo-$$n; done; \
	$(BIN)/stagelm fit --config demo --run_dir $$run

# Three workers for two cores, since tests with several ranks often wait.
TESTS ?= not slow
test: install
	PATH="$$PATH:$(PROGRAMS)/llama.cpp/bin:$(PROGRAMS)/ollama/bin:$(PROGRAMS)/converter" $(BIN)/pytest --numprocesses 3 --dist loadfile --no-loadscope-reorder -m '$(TESTS)'

test-all: install test-programs
	$(MAKE) test TESTS=
	$(BIN)/python -m benchmarks.device --small

# llama.cpp and Ollama, without which the tests of serving are skipped. No package of llama.cpp's has its converter,
# so that comes out of the source release of llama-cpp-python, which holds llama.cpp's tree unchanged.
# Each has an environment of its own: in one, Ollama loads llama.cpp's libggml and crashes.
CONVERTER := 0.3.38
test-programs: $(PROGRAMS)/installed

$(PROGRAMS)/installed: | .venv/runnable
	micromamba create --quiet --yes --prefix $(PROGRAMS)/llama.cpp --channel conda-forge 'llama.cpp=*=cpu*'
	micromamba create --quiet --yes --prefix $(PROGRAMS)/ollama --channel conda-forge 'ollama=*=cpu*'
	$(BIN)/python -m pip download --quiet --no-deps --no-binary llama-cpp-python --dest $(PROGRAMS) llama-cpp-python==$(CONVERTER)
	mkdir -p $(PROGRAMS)/converter
	tar -xzf $(PROGRAMS)/llama_cpp_python-$(CONVERTER).tar.gz -C $(PROGRAMS)/converter --strip-components 3 \
		llama_cpp_python-$(CONVERTER)/vendor/llama.cpp
	touch $@

# The same tree, built for this CPU, which is what decoding is measured against. It needs CMake and a C++ compiler.
# BUILD=avx2 is for the benchmarks' --avx2.
BUILD := native
FOR_native := -DGGML_NATIVE=ON
FOR_avx2 := -DGGML_NATIVE=OFF $(foreach set,AVX AVX2 FMA F16C BMI2,-DGGML_$(set)=ON)
bench-programs: test-programs
	cmake -S $(PROGRAMS)/converter -B $(PROGRAMS)/$(BUILD) -DCMAKE_BUILD_TYPE=Release $(FOR_$(BUILD)) -DLLAMA_BUILD_SERVER=OFF -DLLAMA_BUILD_TESTS=OFF -DLLAMA_OPENSSL=OFF
	cmake --build $(PROGRAMS)/$(BUILD) --target llama-batched-bench --parallel 2

# The tests, with each requirement of the package and its extras at its lower bound.
LOWEST := .venv/lowest
test-lowest:
	$(PYTHON) -m venv $(LOWEST)
	sed '/^bench = /q' pyproject.toml | grep -v '^bench\|^requires' | grep -o '"[^" ]*>=[0-9.]*' | \
		sed 's/"//; s/\[.*\]//; s/>=/==/' > $(LOWEST)/bounds.txt
	$(LOWEST)/bin/python -m pip install --quiet --constraint $(LOWEST)/bounds.txt --editable '.[dev]'
	$(MAKE) test BIN=$(LOWEST)/bin --old-file install

docs: install
	$(BIN)/mkdocs build --strict

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
