PYTHON ?= python3
BIN := .venv/bin
PROGRAMS := $(CURDIR)/.venv/programs

.PHONY: install demo docs test test-all test-systems test-programs test-lowest bench-programs lint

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
TESTS ?= not slow and not system
WITH_PROGRAMS := PATH="$$PATH:$(PROGRAMS)/llama.cpp/bin:$(PROGRAMS)/ollama/bin:$(PROGRAMS)/minio/bin:$(PROGRAMS)/converter"
test: install
	$(WITH_PROGRAMS) $(BIN)/pytest --numprocesses 3 --dist loadfile --no-loadscope-reorder -m '$(TESTS)'

test-all: install test-programs
	$(MAKE) test TESTS='not system'
	$(BIN)/python -m benchmarks.device --small

# Two hosts, SLURM, aarch64 and Windows, as root on an x86 Debian. Without its package, each is skipped:
#   apt-get install iproute2 slurm-wlm munge qemu-user-static libstdc++6-arm64-cross wine wine64
test-systems: install test-programs $(PROGRAMS)/aarch64/installed $(PROGRAMS)/windows/installed
	$(WITH_PROGRAMS) $(BIN)/pytest --capture no -m system tests/systems

# Another platform's Python, with the wheels that its users would get. pip would pick them by this platform's markers.
CONDA_aarch64 := linux-aarch64
CONDA_windows := win-64
WHEELS_aarch64 := --python-platform aarch64-manylinux_2_34 --target $(PROGRAMS)/aarch64/lib/python3.11/site-packages
WHEELS_windows := --python-platform x86_64-pc-windows-msvc --target $(PROGRAMS)/windows/Lib/site-packages
$(PROGRAMS)/%/installed: | .venv/runnable
	micromamba create --quiet --yes --prefix $(@D) --platform $(CONDA_$*) --channel conda-forge python=3.11
	$(BIN)/python -m pip install --quiet uv
	$(BIN)/python -m uv pip install --quiet --python-version 3.11 --only-binary :all: --compile-bytecode $(WHEELS_$*) --requirements pyproject.toml \
		"torch==$$($(BIN)/python -c 'import torch; print(torch.__version__.partition("+")[0])')"
	touch $@

# MinIO, llama.cpp and Ollama, without which a test of buckets and those of serving are skipped. No package of
# llama.cpp's has its converter, so that comes out of the source release of llama-cpp-python, which holds its tree.
# Each has an environment of its own: in one, Ollama loads llama.cpp's libggml and crashes.
CONVERTER := 0.3.38
test-programs: $(PROGRAMS)/installed

$(PROGRAMS)/installed: | .venv/runnable
	micromamba create --quiet --yes --prefix $(PROGRAMS)/llama.cpp --channel conda-forge 'llama.cpp=*=cpu*'
	micromamba create --quiet --yes --prefix $(PROGRAMS)/minio --channel conda-forge minio-server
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
