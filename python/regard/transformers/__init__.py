"""Regard as an attention implementation for Hugging Face transformers.

Importing this package registers ``attn_implementation="regard"``.
"""

from transformers import AttentionInterface, AttentionMaskInterface

from ._attention import attention_forward
from ._layers import NAME
from ._mask import create_mask
from ._models import check_models_when_built, enable
from ._record import record

__all__ = ["enable", "record"]

AttentionInterface.register(NAME, attention_forward)
AttentionMaskInterface.register(NAME, create_mask)
check_models_when_built()
