"""The block size of a model that mixes attention with recurrent layers.

vLLM keeps both kinds of state in pages of one size, so it enlarges the attention block until its
keys and values take at least as many bytes as one recurrent layer's state.
"""

from regard._core import Config
from regard._models.layers import State
from regard._models.section import Section

BLOCK_STEP = 16
_BYTES = {
    "float64": 8,
    "float32": 4,
    "float16": 2,
    "bfloat16": 2,
    "float8_e4m3": 1,
    "float8_e5m2": 1,
}


def least_block_size(state: State, config: Config) -> int:
    """Return the smallest block size that vLLM could give these layers on one device."""
    state_bytes = state.convolution * _BYTES[config.dtype]
    state_bytes += state.recurrent * _BYTES[state.recurrent_dtype or config.dtype]
    channels = config.head_size + (0 if config.use_mla else config.value_size)
    step_bytes = BLOCK_STEP * config.num_kv_heads * channels * _BYTES[config.kv_cache_dtype]
    return BLOCK_STEP * max(1, -(-state_bytes // step_bytes))


def _state_dtype(section: Section, key: str) -> str:
    name = section.text(key)
    if name not in ("", "auto", *_BYTES):
        raise section.error(key, "it must be float32, float16 or bfloat16")
    return "" if name == "auto" else name


def _mamba2(inner: int, groups: int, state_size: int, kernel: int, dtype: str = "") -> State:
    return State((kernel - 1) * (inner + 2 * groups * state_size), inner * state_size, dtype)


def mamba(section: Section) -> State:
    """Jamba's layers."""
    inner = section.size("mamba_expand") * section.size("hidden_size")
    return State((section.size("mamba_d_conv") - 1) * inner, inner * section.size("mamba_d_state"))


def mamba2(section: Section) -> State:
    """The layers of Bamba, Granite 4 and Falcon-H1."""
    inner = section.optional_size("mamba_d_ssm")
    inner = inner or section.size("mamba_expand") * section.size("hidden_size")
    sizes = ("mamba_n_groups", "mamba_d_state", "mamba_d_conv")
    groups, state_size, kernel = map(section.size, sizes)
    return _mamba2(inner, groups, state_size, kernel)


def nemotron_h(section: Section) -> State:
    """Mamba-2 layers under other names, whose state has its own dtype."""
    inner = section.size("mamba_num_heads") * section.size("mamba_head_dim")
    groups, state_size, kernel = map(section.size, ("n_groups", "ssm_state_size", "conv_kernel"))
    dtype = _state_dtype(section, "mamba_ssm_cache_dtype")
    return _mamba2(inner, groups, state_size, kernel, dtype)


def gated_delta(section: Section) -> State:
    """The layers of Qwen3-Next and Qwen3.5."""
    key_size = section.size("linear_key_head_dim")
    keys = section.size("linear_num_key_heads") * key_size
    values = section.size("linear_num_value_heads") * section.size("linear_value_head_dim")
    history = section.size("linear_conv_kernel_dim") - 1
    dtype = _state_dtype(section, "mamba_ssm_dtype")
    return State(history * (2 * keys + values), values * key_size, dtype)


def short_convolution(section: Section) -> State:
    """LFM2's layers."""
    return State((section.size("conv_L_cache") - 1) * section.size("hidden_size"), 0)
