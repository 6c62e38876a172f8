# Everything goes into .venv, build/ and dist/. REGARD_CUDA=OFF skips the GPU backends.
SHELL := bash
.SHELLFLAGS := -o pipefail -c

PYTHON ?= python3
REGARD_WERROR ?= OFF

# The demo alone is built for just the cards that are present, such as 86 for SM 8.6, or for none.
ifeq ($(filter-out demo,$(MAKECMDGOALS)),)
CARDS := $(shell nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null \
	| grep -xE '[0-9]+\.[0-9]' | tr -d . | sort -u)
REGARD_CUDA ?= $(if $(CARDS),AUTO,OFF)
REGARD_CUDA_ARCHITECTURES ?= $(subst $() ,;,$(CARDS:%=%-real))
REGARD_HOPPER ?= $(if $(filter-out 90,$(CARDS)),$(if $(filter 90,$(CARDS)),ON,OFF),ON)
endif
REGARD_CUDA ?= AUTO
REGARD_CUDA_ARCHITECTURES ?=
REGARD_HOPPER ?= ON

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
# pip's output goes to a log, of which the compiler's progress is shown, or all if it fails.
install_package = mkdir -p build; $(PIP) install --verbose --no-build-isolation \
	-Cbuild-dir=$(BUILD) -Ccmake.define.GTest_ROOT=$(CURDIR)/.venv/gtest/usr \
	-Ccmake.define.REGARD_CUDA=$(REGARD_CUDA) -Ccmake.define.REGARD_WERROR=$(REGARD_WERROR) \
	-Ccmake.define.REGARD_HOPPER=$(REGARD_HOPPER) \
	-Ccmake.define.REGARD_CUDA_ARCHITECTURES='$(REGARD_CUDA_ARCHITECTURES)' \
	-Ccmake.define.REGARD_TESTS=$(2) -Ccmake.define.CMAKE_EXPORT_COMPILE_COMMANDS=ON '.$(1)' 2>&1 \
	| tee build/install.log | sed -nuE 's|^ *\[([0-9]*0)/([0-9]+)\].*|  \1 of \2 steps|p' \
	|| { cat build/install.log; exit 1; }

.PHONY: demo install install-dev wheel check-machine-code test test-sanitized build-sanitized test-vllm lint format clean
.NOTPARALLEL:

demo: install
	@$(BIN)/regard bench qwen3vl-small
	@$(BIN)/regard backends | grep '^This build' || true

install: .venv/ready
	@echo 'Building Regard$(if $(filter OFF,$(REGARD_CUDA)), for the CPU alone).'
	@$(call install_package,,OFF)

install-dev: .venv/ready | .venv/gtest
	@echo 'Building Regard and its tests, and installing PyTorch, transformers and the linters.'
	@$(call install_package,$(DEV_EXTRAS),ON)

# For every GPU. From Python 3.12 it serves all later ones too; its manylinux tag is this system's.
wheel: .venv/ready
	$(PIP) install --quiet auditwheel patchelf
	rm -rf build/wheel
	$(BIN)/python -m build --outdir build/wheel -Cwheel.py-api=cp312 \
	  -Ccmake.define.REGARD_CUDA=$(REGARD_CUDA:AUTO=ON) -Ccmake.define.REGARD_BUNDLE_OPENMP=ON
	$(BIN)/python -m zipfile --extract build/wheel/*.whl build/wheel/files
	$(MAKE) check-machine-code LIBRARY=build/wheel/files/regard/libregard.so
	$(BIN)/auditwheel repair --exclude libgomp.so.1 --wheel-dir dist build/wheel/*.whl

# For a fault of ptxas, which tests/machine_code.py describes.
LIBRARY ?= $(BUILD)/libregard.so
check-machine-code: .venv/ready
	$(PIP) install --quiet --upgrade --target build/sass 'nvidia-cuda-cuobjdump==13.*' 'nvidia-cuda-nvdisasm==13.*'
	PATH=$(CURDIR)/build/sass/nvidia/cu13/bin:$$PATH $(BIN)/python tests/machine_code.py $(LIBRARY)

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
