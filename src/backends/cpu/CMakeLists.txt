# No file gets -m flags: see kernel/target.hpp.
set(kernels isa/portable.cpp isa/avx2.cpp isa/avx512.cpp isa/avx512_bf16.cpp isa/amx_bf16.cpp)
target_sources(regard PRIVATE backend.cpp isa.cpp schedule.cpp scratch.cpp ${kernels})

# The kernels spell out each fused multiply-add. Left to the compiler, two copies of one loop could
# round differently, and a result's bits would follow the way that the work was divided.
set_source_files_properties(${kernels} TARGET_DIRECTORY regard
  PROPERTIES COMPILE_OPTIONS -ffp-contract=off)
