"""What a backend documents that it cannot do, although no capability can say so."""

# These have their limits listed here. Any other may decline any plan.
BUILT_IN = {"cpu", "cuda", "cudnn", "hopper", "reference"}

# Backends whose library compiles kernels in memory as it plans.
COMPILE_THEIR_KERNELS = {"cudnn"}

# Backends whose plans fix token and head strides, and refuse a run with others.
FIXED_STRIDES = {"cudnn"}

# A vision call cannot force these: there, as in vLLM, the name means another backend.
NOT_FOR_VISION = {"flashinfer"}

# Backends that give the right result on a GPU even if `max_seqlen_q` or `max_seqlen_k` is false.
BOUNDS_ARE_HINTS = {"cuda", "cudnn", "hopper"}

# Backends that keep float16's accuracy over very many keys, beyond what the contract asks.
KEEP_LONG_SUMS = {"cpu", "cuda", "cudnn", "hopper", "reference"}
# Those of them that lose the weights under float16's least number, as docs/cudnn.md says.
LOSE_SMALL_WEIGHTS = {"cudnn"}
# What a sum of one sign loses on tensor cores, for each key that is not split off: docs/api.md.
DRIFT_PER_KEY = 7e-9

# Words of the reasons that the adapters document. A library that fails to compile is none of them.
ADAPTERS_DECLINE = {
    "flashinfer": "only causal windows|32-bit offsets|its kernels",
    "flash_attn": "its kernel would get|its kernels",
    "torch_sdpa": "its kernel would get|it would pad|its kernels take",
    "flex_attention": "its kernel would get|it would pad|its kernels take",
}


def plan_time_refusal(name, problem):
    """Words of the reason with which this backend must decline the problem, or None."""
    masked = "mask" in problem.options or "block_mask" in problem.options
    if name == "hopper" and masked and max(array.shape[-1] for array in problem.arrays) > 256:
        return "none of its tiles"
    if name != "cudnn":
        return None
    if not 2**-100 <= problem.options.get("scale", 1) <= 1024:
        return "positive scale"
    if any(
        array.numel() and array.shape[axis] > 1 and array.stride(axis) == 0
        for array in problem.arrays
        for axis in (-3, -2)
    ):
        return "positive strides"
    if any((array.shape[-2] - 1) * array.stride(-2) >= 2**30 for array in problem.arrays):
        return "heads within"
    return None
