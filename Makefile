# Everything goes into .venv and build/. `make demo REGARD_CUDA=OFF` skips the GPU backends.
PYTHON ?= python3
REGARD_CUDA ?= AUTO
REGARD_WERROR ?= OFF
REGARD_CUDA_ARCHITECTURES ?=

BIN := $(CURDIR)/.venv/bin
BUILD := build/python
VLLM := $(CURDIR)/build/vllm
DEV_EXTRAS := [test,lint]
export PATH := $(BIN):$(PATH)

PIP := $(BIN)/python -m pip --disable-pip-version-check
CXX_SOURCES = $(shell find bench examples include python src tests \
	-name '*.[ch]pp' -o -name '*.[ch]' -o -name '*.cu' -o -name '*.cuh')

# Without isolation the build folder stays valid, so all targets share one compile of the library.
# The arguments are the extras, and whether to build the C++ tests.
install_package = $(PIP) install --quiet --no-build-isolation -Cbuild-dir=$(BUILD) \
	-Ccmake.define.GTest_ROOT=$(CURDIR)/.venv/gtest/usr \
	-Ccmake.define.REGARD_CUDA=$(REGARD_CUDA) -Ccmake.define.REGARD_WERROR=$(REGARD_WERROR) \
	$(REGARD_CUDA_ARCHITECTURES:%=-Ccmake.define.REGARD_CUDA_ARCHITECTURES='%') \
	-Ccmake.define.REGARD_TESTS=$(2) -Ccmake.define.CMAKE_EXPORT_COMPILE_COMMANDS=ON '.$(1)'

.PHONY: demo install install-dev test test-sanitized build-sanitized test-vllm lint format clean
.NOTPARALLEL:

demo: install
	@$(BIN)/regard bench qwen3vl-small
	@$(BIN)/regard backends | grep '^This build' || true

install: .venv/ready
	@echo 'Building Regard; the first build takes some minutes.'
	@$(call install_package,,OFF)

install-dev: .venv/ready | .venv/gtest
	@echo 'Building Regard and its tests, and installing PyTorch, transformers and the linters.'
	@$(call install_package,$(DEV_EXTRAS),ON)

# Threads that spin while idle make the many short calls several times slower on a busy machine.
test: export OMP_WAIT_POLICY ?= passive
test: install-dev
	ctest --test-dir $(BUILD) --output-on-failure --no-tests=error
	$(BIN)/python -m pytest

# The C++ tests under the address and undefined-behaviour sanitizers, then the thread sanitizer.
test-sanitized: build-sanitized
	$(BIN)/ctest --preset sanitize
	$(BIN)/ctest --preset threads

build-sanitized: .venv/ready | .venv/gtest
	set -e; for preset in sanitize threads; do \
	  $(BIN)/cmake --preset $$preset -GNinja -DGTest_ROOT=$(CURDIR)/.venv/gtest/usr; \
	  $(BIN)/cmake --build --preset $$preset; \
	done

# vLLM pins its own PyTorch, so it has its own environment, and Regard goes there as a wheel.
test-vllm: .venv/ready
	$(MAKE) -f tests/vllm/environment.mk PYTHON=$(BIN)/python ROOT=$(VLLM)
	rm -rf $(VLLM)/wheel
	$(PIP) wheel --quiet --no-build-isolation --no-deps --wheel-dir $(VLLM)/wheel \
	  -Cbuild-dir=$(VLLM)/regard -Ccmake.define.REGARD_CUDA=OFF .
	$(VLLM)/venv/bin/python -m pip install --quiet --force-reinstall --no-deps $(VLLM)/wheel/*.whl
	$(VLLM)/venv/bin/python -m pytest tests/vllm

lint: install-dev
	@$(BIN)/clang-format --dry-run --Werror $(CXX_SOURCES)
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	$(BIN)/mypy
	@$(BIN)/python .ci/tidy.py $(BUILD) $(filter %.c %.cpp %.cu,$(CXX_SOURCES))

format: install-dev
	@$(BIN)/clang-format -i $(CXX_SOURCES)
	$(BIN)/ruff check --select I --fix
	$(BIN)/ruff format

clean:
	rm -rf .venv build dist

.venv/ready: pyproject.toml
	$(PYTHON) -m venv .venv
	$(PIP) install --quiet 'pip>=23.1' 'cmake>=3.25' ninja build
	@$(BIN)/python -c 'import build; print(*build.ProjectBuilder(".").build_system_requires, sep="\n")' \
	  > .venv/build-requirements.txt
	$(PIP) install --quiet -r .venv/build-requirements.txt
	@touch $@

# PyPI has no GoogleTest. Where the system lacks it, Debian's package is unpacked here, without root.
.venv/gtest:
	@mkdir -p $@
	@echo '#include <gtest/gtest.h>' | $(CXX) -E -x c++ - >/dev/null 2>&1 \
	  || (cd $@ && apt-get download libgtest-dev && dpkg -x libgtest-dev*.deb .) \
	  || { rm -r $@; echo 'GoogleTest is missing, so the C++ unit tests will be skipped.'; }
