# Makes $(ROOT)/venv, in which vLLM runs on an x86-64 CPU, from PyPI alone.
# Later releases do not start there without triton-cpu, which is not on PyPI.
VERSION := 0.33.0

VENV_PYTHON := $(ROOT)/venv/bin/python
PIP := $(VENV_PYTHON) -m pip --disable-pip-version-check
SOURCE := $(ROOT)/vllm-$(VERSION)

.PHONY: kernels
kernels: $(SOURCE)/ready
	$(MAKE) -C $(SOURCE) -f $(CURDIR)/tests/vllm/cpu_kernels.mk PYTHON=$(VENV_PYTHON)

# pip runs vLLM's setup.py before it saves the source; the variables keep that from looking for CUDA.
$(SOURCE)/ready:
	$(PYTHON) -m venv --clear $(ROOT)/venv
	$(PIP) install --quiet vllm==$(VERSION) pytest pytest-timeout rich \
	  setuptools-rust setuptools-scm wheel
	VLLM_TARGET_DEVICE=empty VLLM_VERSION_OVERRIDE=$(VERSION) $(PIP) download --quiet --no-deps \
	  --no-binary vllm --no-build-isolation --dest $(ROOT) vllm==$(VERSION)
	tar -xzf $(SOURCE).tar.gz -C $(ROOT)
	@touch $@
