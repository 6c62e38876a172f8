"""Attention under `torch.compile`."""

from typing import Any

import torch
from torch import Tensor

import regard
from regard._ops import _autograd_kernel
from regard._record import is_recording

from ._deferred import is_deferred, resolve
from ._lengths import Options
from ._run import autocast, given, ragged, run

_NAME = "regard::_transformers_attention"
_SCALARS = {
    "attn_type": "str",
    "causal": "bool",
    "vision": "bool",
    "backend": "str?",
    "window": "SymInt[]?",
    "scale": "float?",
    "softcap": "float?",
    "max_seqlen_q": "SymInt?",
    "max_seqlen_k": "SymInt?",
    "block_mask_size": "SymInt[]?",  # It has a default, as saved graphs may lack it.
}


def _attend(
    q: Tensor, k: Tensor, v: Tensor, arrays: list[Tensor], names: str, *scalars: Any
) -> Tensor:
    options: Options = dict(zip([*names.split(), *_SCALARS], [*arrays, *scalars], strict=False))
    options["window"] = options["window"] and tuple(options["window"])
    return run(q, k, v, resolve(q, k, options) if is_deferred(options) else options)


def _fake(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> Tensor:
    return q.new_empty((*q.shape[:-1], v.shape[-1]))


torch.library.define(
    _NAME,
    "(Tensor q, Tensor k, Tensor v, Tensor[] arrays, str names, "
    f"{', '.join(f'{kind} {name}' for name, kind in _SCALARS.items())}=None) -> Tensor",
    # Replaying a CUDA graph would skip what the operator does on the host.
    tags=[getattr(torch.Tag, "cudagraph_unsafe", torch.Tag.pt2_compliant_tag)],
)
torch.library.impl(_NAME, "default", _attend)
torch.library.register_fake(_NAME, _fake)
torch.library.impl(
    _NAME, "Autograd", _autograd_kernel(torch.ops.regard._transformers_attention.default)
)


def run_traced(q: Tensor, k: Tensor, v: Tensor, options: Options) -> Tensor:
    """As `run`. It is a plain `regard.attention` unless something must happen on the host."""
    q, k, v = autocast(q, k, v)
    if not is_deferred(options) and not is_recording():
        rows: Tensor = regard.attention(*ragged(q, k, v, options), **given(options))
        return rows.view(*q.shape[:-1], v.shape[-1])
    arrays = {name: x for name, x in given(options).items() if name not in _SCALARS}
    scalars = [options.get(name) for name in _SCALARS]
    out: Tensor = torch.ops.regard._transformers_attention(
        q, k, v, list(arrays.values()), " ".join(arrays), *scalars
    )
    return out
