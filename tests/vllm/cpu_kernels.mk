# Adds vLLM's CPU kernels to its wheel from PyPI, which has only the CUDA ones.
# Run in an unpacked source release of the same version, with PYTHON set to the wheel's interpreter.
#
# vLLM's own build makes three instruction sets and clones oneDNN. This makes AVX2 alone, and
# without oneDNN vLLM gives its matrix products to PyTorch. Attention is compiled as it is.
SITE := $(shell $(PYTHON) -c 'import sysconfig; print(sysconfig.get_path("platlib"))')
PYTHON_HEADERS := $(shell $(PYTHON) -c 'import sysconfig; print(sysconfig.get_path("include"))')

UNITS := cpu_attn activation bindings_without_onednn cpu_fused_moe cpu_isa dynamic_4bit_int_moe_cpu \
	fp8_quant layernorm mamba_cpu mla_decode pos_encoding sampling_kernels sgl-kernels/fla \
	spec_decode_utils utils

CXXFLAGS := -std=gnu++20 -O3 -w -fPIC -fopenmp -mavx2 -mf16c
CPPFLAGS := -DNDEBUG -DPy_LIMITED_API=3 -DTORCH_EXTENSION_NAME=_C_AVX2 -DVLLM_CPU_EXTENSION \
	-DVLLM_NUMA_DISABLED -Icsrc -I$(PYTHON_HEADERS) -I$(SITE)/torch/include \
	-I$(SITE)/torch/include/torch/csrc/api/include

# vLLM looks for one of the three names, by the processor.
$(SITE)/vllm/_C_AVX2.abi3.so: $(UNITS:%=csrc/cpu/%.o)
	$(CXX) -shared -fopenmp -o $@ $^ -L$(SITE)/torch/lib -lc10 -ltorch_cpu
	ln -sf $(@F) $(@D)/_C_AVX512.abi3.so
	ln -sf $(@F) $(@D)/_C.abi3.so

csrc/cpu/cpu_attn.o: csrc/cpu/cpu_attn_dispatch_generated.h

csrc/cpu/cpu_attn_dispatch_generated.h:
	$(PYTHON) csrc/cpu/generate_cpu_attn_dispatch.py

csrc/cpu/bindings_without_onednn.cpp: csrc/cpu/torch_bindings.cpp
	sed 's/^#if defined(__AVX512F__) || defined(__AVX2__) ||/#if/' $< > $@
