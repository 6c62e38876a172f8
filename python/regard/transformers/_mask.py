"""The mask function, which transformers calls once a forward pass for each kind of layer."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from transformers import masking_utils

from ._lengths import Extent, Options, lengths_for
from ._pattern import MaskFunction, Pattern, recognise
from ._run import untraced


class LazyMask(Tensor):
    """Eager attention's additive `[batch, 1, queries, keys]` mask, built only if it is used.

    It has to be a four-axis tensor: `generate` feeds masks back into the model, which passes on
    only those, and some models slice a mask or add to it. Any such operation gets the real thing.
    """

    pattern: Pattern | None
    lengths: Options | None  # With `pattern`, the whole mask; None if only `visible` will do.
    visible: Callable[[], Tensor]  # The boolean form.
    additive: Tensor | None = None  # Once handed out, it may be written to, so it alone is valid.

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def of(
        shape: tuple[int, ...],
        dtype: torch.dtype,
        device: torch.device,
        pattern: Pattern | None,
        lengths: Options | None,
        build: Callable[[], Tensor],
    ) -> "LazyMask":
        """A mask whose boolean form `build` makes."""
        mask = Tensor._make_wrapper_subclass(LazyMask, shape, dtype=dtype, device=device)
        mask.pattern, mask.lengths, mask.visible = pattern, lengths, cache(build)
        return mask

    def materialise(self) -> Tensor:
        """The additive form."""
        if self.additive is None:
            hidden = torch.full(
                self.shape, torch.finfo(self.dtype).min, dtype=self.dtype, device=self.device
            )
            self.additive = hidden.masked_fill_(self.visible(), 0)
        return self.additive

    def to(self, *args: Any, **kwargs: Any) -> Tensor:
        """Stays lazy as it follows a model from device to device."""
        target = torch.empty(0, dtype=self.dtype, device=self.device).to(*args, **kwargs)
        if self.additive is not None or target.dtype != self.dtype or kwargs.get("copy"):
            return self.materialise().to(*args, **kwargs)
        device = target.device
        if device == self.device:
            return self
        lengths = tree_map_only(Tensor, lambda array: array.to(device), self.lengths)
        return LazyMask.of(
            self.shape, self.dtype, device, self.pattern, lengths, lambda: self.visible().to(device)
        )

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operation: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        # Some speech encoders take the mask to be boolean, as sdpa's is, and ask what it hides.
        if operation is torch.ops.aten.logical_not.default and args[0].additive is None:
            return ~args[0].visible()
        args, kwargs = tree_map_only(LazyMask, LazyMask.materialise, (args, kwargs or {}))
        return operation(*args, **kwargs)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"LazyMask(shape={list(self.shape)}, {self.pattern}, lengths={self.lengths})"


@untraced
def create_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: MaskFunction = masking_utils.causal_mask_function,
    attention_mask: Tensor | None = None,
    local_size: int | None = None,
    allow_is_bidirectional_skip: bool = False,
    use_vmap: bool = False,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    **_: Any,
) -> Tensor | None:
    """Works out the lengths. Returns None where eager attention has no mask either."""
    q_offset = int(q_offset)  # A static cache goes on to advance this tensor in place.
    extent = Extent(batch_size, q_length, kv_length, q_offset - kv_offset, torch.device(device))
    pattern = recognise(mask_function)

    lengths = None
    padding = masking_utils.prepare_padding_mask(attention_mask, kv_length, kv_offset)
    if pattern is not None and padding is None:
        lengths = lengths_for(pattern, None, extent)
    elif pattern is not None and padding is not None and padding.shape[:-1] == (batch_size,):
        lengths = lengths_for(pattern, padding[:, kv_offset : kv_offset + kv_length].bool(), extent)

    window_is_idle = local_size is None or kv_length < local_size
    if allow_is_bidirectional_skip and window_is_idle and lengths == {}:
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
    shape = (batch_size, 1, q_length, kv_length)
    return LazyMask.of(shape, dtype, extent.device, pattern, lengths, build)
