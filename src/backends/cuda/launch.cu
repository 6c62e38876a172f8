// Starting a compiled kernel from the host.
#include <algorithm>

#include "backends/cuda/backend.hpp"
#include "backends/cuda/kernels.hpp"
#include "backends/cuda/tiles.hpp"
#include "core/tensors.hpp"
#include "gpu/host/passes.cuh"

namespace regard::cuda {

using namespace gpu;

namespace {

Passes make_passes(const Request& request, const DeviceInfo& device, const Candidate& candidate) {
  const std::size_t index = candidate.variant->kernel;
  const DType dtype = request.config.dtype;
  MaskedKernel kernel = index == kShapes.size()   ? float_kernel()
                        : dtype == DType::float32 ? listed_kernel<float>(index)
                        : dtype == DType::float16 ? listed_kernel<__half>(index)
                                                  : listed_kernel<__nv_bfloat16>(index);
  load_kernel(kernel);
  if (!request.config.has_mask) kernel.shared_bytes -= static_cast<int>(kernel.mask_bytes);
  int per_sm = 0;
  check_cuda(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&per_sm, kernel.function, kernel.threads,
                                                           kernel.shared_bytes),
             "cudaOccupancyMaxActiveBlocksPerMultiprocessor");
  return {request,
          candidate,
          menu().costs,
          {kernel, std::max(per_sm, 1) * device.cores, can_overlap(kernel)}};
}

class CudaPlan final : public Plan {
 public:
  CudaPlan(const Request& request, const DeviceInfo& device, const Candidate& candidate)
      : Plan(request),
        planned_(make_passes(request, device, candidate)),
        unaligned_(candidate.variant == &floats() ? planned_
                                                  : make_passes(request, device, {&floats()})) {}

  std::size_t schedule_bytes() const override { return planned_.schedule_bytes(); }
  std::size_t workspace_bytes() const override {
    return std::max(planned_.workspace_bytes(), unaligned_.workspace_bytes(false));
  }
  std::size_t least_workspace_bytes() const override {
    return std::max(planned_.workspace_bytes(prepared()), unaligned_.workspace_bytes(false));
  }
  std::string describe() const override { return planned_.describe(prepared()); }

 private:
  void make_schedule(void* memory, Stream stream) const override {
    planned_.prepare(memory, stream);
  }

  bool reads_schedule_of(const Plan& leader) const override {
    return planned_.runs_as(dynamic_cast<const CudaPlan&>(leader).planned_);
  }

  static const Variant& floats() { return menu().variants.back(); }

  void launch(const Tensors& tensors, const Execution& execution) const override {
    const bool as_planned = &planned_.variant() == &floats() || !first_unaligned(tensors);
    const Passes& passes = as_planned ? planned_ : unaligned_;
    const CurrentDevice current(passes.context());
    Job job = passes.job();
    passes.begin(request(), tensors, execution, as_planned ? schedule() : nullptr, job);
    passes.attend(job, execution);
  }

  Passes planned_;
  Passes unaligned_;  // For a run whose rows are not aligned, though the plan's were.
};

}  // namespace

std::unique_ptr<Plan> make_plan(const Request& request, const DeviceInfo& device,
                                const Candidate& candidate) {
  const CurrentDevice current(device.device.index);
  return std::make_unique<CudaPlan>(request, device, candidate);
}

}  // namespace regard::cuda
