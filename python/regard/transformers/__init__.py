"""Regard as an attention implementation for Hugging Face transformers.

Importing this package registers ``attn_implementation="regard"``.
"""

from transformers import AttentionInterface, AttentionMaskInterface

from regard._record import record

from ._attention import attention_forward
from ._layers import NAME, PACKED, PAGED
from ._loading import follow_models_that_ask
from ._mask import create_mask
from ._paged import paged_attention_forward
from ._switch import enable
from ._towers import packed_attention_forward

__all__ = ["enable", "record"]

AttentionInterface.register(NAME, attention_forward)
AttentionInterface.register(PACKED, packed_attention_forward)
AttentionInterface.register(PAGED, paged_attention_forward)
AttentionMaskInterface.register(NAME, create_mask)
AttentionMaskInterface.register(PACKED, create_mask)
follow_models_that_ask()
