"""Drop-ins for the inference functions of the `flash_attn` package, version 2."""

from regard.flash_attn._functions import flash_attn_func, flash_attn_varlen_func
from regard.flash_attn._kvcache import flash_attn_with_kvcache

__all__ = ["flash_attn_func", "flash_attn_varlen_func", "flash_attn_with_kvcache"]
