"""The mask function, which transformers calls once a forward pass for each kind of layer."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils

from ._deferred import deferred_lengths
from ._lazy import Contents, LazyMask, TracedMask
from ._lengths import Extent, lengths_for, outline_now
from ._pattern import MaskFunction, recognise


def create_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: MaskFunction = masking_utils.causal_mask_function,
    attention_mask: Tensor | None = None,
    local_size: int | None = None,
    allow_is_causal_skip: bool = True,
    allow_is_bidirectional_skip: bool = False,
    use_vmap: bool = False,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    **_: Any,
) -> Tensor | None:
    """Works out the lengths. Returns None where eager attention has no mask either."""
    traced = torch.compiler.is_compiling()
    device = torch.device(device)
    if isinstance(q_offset, Tensor):  # A static cache goes on to advance this tensor in place.
        q_offset = q_offset.clone() if traced else int(q_offset)

    pattern = recognise(mask_function, has_overlay=use_vmap)
    padding = masking_utils.prepare_padding_mask(attention_mask, kv_length, kv_offset)
    lengths = None
    if pattern is not None and (padding is None or padding.shape[:-1] == (batch_size,)):
        if padding is not None:
            padding = padding[:, kv_offset : kv_offset + kv_length].bool()
        first_query: Any = q_offset - kv_offset
        extent = Extent(batch_size, q_length, kv_length, first_query, device, kv_offset)
        if traced:
            lengths = deferred_lengths(pattern, padding, extent)
        else:
            # This is how transformers marks a step that `generate` may compile.
            steady = q_length == 1 and not allow_is_causal_skip
            rows = None if padding is None else outline_now(padding)
            lengths = lengths_for(pattern, rows, extent, steady)

    hides_nothing = allow_is_bidirectional_skip and lengths is not None and not lengths
    if hides_nothing and (local_size is None or kv_length < local_size):
        return None

    build = partial(
        masking_utils.sdpa_mask,
        batch_size=batch_size,
        q_length=q_length,
        kv_length=kv_length,
        q_offset=q_offset,
        kv_offset=kv_offset,
        mask_function=mask_function,
        attention_mask=attention_mask,
        allow_is_causal_skip=False,
        use_vmap=use_vmap,
        device=device,
    )
    contents = Contents(dtype, pattern, lengths, build)
    if lengths is None:
        contents.visible()  # A compiled step then takes the mask, not its recipe.
    shape = (batch_size, 1, q_length, kv_length)
    kind = TracedMask if torch.compiler.is_dynamo_compiling() else LazyMask
    return kind.of(contents, shape, device)
