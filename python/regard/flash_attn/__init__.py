"""Drop-ins for the inference functions of the `flash_attn` package, version 2."""

from regard.flash_attn._functions import flash_attn_func, flash_attn_varlen_func
from regard.flash_attn._kvcache import flash_attn_with_kvcache
from regard.flash_attn._packed import (
    flash_attn_kvpacked_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
)

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]
