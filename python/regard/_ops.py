"""The operations as PyTorch operators, `torch.ops.regard`, for tracers. Eager calls skip them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from regard import _core, _functionalize, _record, _vmap
from regard._torch import refuse_backward

# An argument has one type, so a scale is a number, `k_scale`, or a tensor, `k_scales`.
_SCALES = {"k_scale": "float", "v_scale": "float", "k_scales": "Tensor", "v_scales": "Tensor"}

# Saved graphs pass these by position, so a new one goes at the end.
ATTENTION_OPTIONS = {
    "cu_seqlens_q": "Tensor",
    "cu_seqlens_k": "Tensor",
    "seq_lens": "Tensor",
    "seq_lens_q": "Tensor",
    "seq_starts": "Tensor",
    "seq_starts_q": "Tensor",
    "block_table": "Tensor",
    "attn_type": "str",
    "causal": "bool",
    "scale": "float",
    "window": "SymInt[]",
    "softcap": "float",
    "alibi_slopes": "Tensor",
    "sinks": "Tensor",
    "mask": "Tensor",
    "prefix_ranges": "Tensor",
    "indices": "Tensor",
    **_SCALES,
    "max_seqlen_q": "SymInt",
    "max_seqlen_k": "SymInt",
    "backend": "str",
    "vision": "bool",
    "return_lse": "bool",
    "batch_invariant": "bool",
    "validate": "bool",
    "block_mask": "Tensor",
    "block_mask_size": "SymInt[]",
}
_WRITE_OPTIONS = {**_SCALES, "validate": "bool"}
_ROTARY_OPTIONS = {"interleaved": "bool", "rotary_size": "SymInt"}

_library = torch.library.Library("regard", "DEF")  # type: ignore[no-untyped-call]


class _DeferredRefusal(torch.autograd.Function):
    """Joins a result to its inputs by a backward pass that can be traced, and raises when run.

    `torch.compile` traces the backward pass of any result that requires a gradient, so raising
    here would stop the forward pass of a model that is merely run without `torch.no_grad`.
    """

    @staticmethod
    def forward(context: Any, result: Tensor, *inputs: Tensor) -> Tensor:
        context.mark_dirty(result)
        context.shapes = [tensor.shape for tensor in (result, *inputs)]
        return result

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, ...]:
        never = torch.ops.regard._refuse_backward(gradient)
        return tuple(never.expand(shape) for shape in context.shapes)


def _tensors(value: object) -> list[Tensor]:
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in _tensors(item)]
    return [value] if isinstance(value, Tensor) else []


def _autograd_kernel(operator: Any) -> Callable[..., Any]:
    """Make a backward pass raise through all that `operator` returns or overwrites.

    `torch.library.register_autograd` refuses an operator that overwrites its arguments.
    """
    written = _functionalize.written_places(operator)

    def kernel(*args: Any) -> Any:
        inputs = [x for x in _tensors(args) if x.requires_grad] if torch.is_grad_enabled() else []
        with torch._C._AutoDispatchBelowAutograd():
            if not inputs:
                return operator(*args)
            with torch.no_grad():
                results = operator(*args)
        for result in [args[place] for place in written] + _tensors(results):
            others = [tensor for tensor in inputs if tensor is not result]
            _DeferredRefusal.apply(result, *others)  # type: ignore[no-untyped-call]
        return results

    return kernel


def _define(
    name: str,
    operands: str,
    options: dict[str, str],
    results: str,
    run: Callable[..., Any],
    fake: Callable[..., Any],
    for_views: Callable[..., Any] | None = None,
) -> None:
    """`run` and `fake` take the operands, then by keyword the options that are not None."""
    count = operands.count(",") + 1

    def by_keyword(function: Callable[..., Any]) -> Callable[..., Any]:
        def kernel(*args: Any) -> Any:
            # The dispatcher leaves out trailing arguments that have their defaults.
            given = zip(options, args[count:], strict=False)
            return function(*args[:count], **{key: x for key, x in given if x is not None})

        return kernel

    parameters = [operands, *(f"{kind}? {key}=None" for key, kind in options.items())]
    qualified = f"regard::{name}"
    schema = f"({', '.join(parameters)}) -> {results}"
    torch.library.define(qualified, schema, lib=_library, tags=[torch.Tag.pt2_compliant_tag])
    torch.library.impl(qualified, "default", by_keyword(run), lib=_library)
    torch.library.register_fake(qualified, by_keyword(fake), lib=_library)
    operator = getattr(torch.ops.regard, name).default
    torch.library.impl(qualified, "Autograd", _autograd_kernel(operator), lib=_library)
    if for_views is not None:
        _functionalize.register(operator, for_views, _library)


def _join_scales(options: dict[str, Any]) -> dict[str, Any]:
    for number, tensor in (("k_scale", "k_scales"), ("v_scale", "v_scales")):
        if tensor in options:
            if number in options:
                raise ValueError(f"{number} is {options[number]}, but {tensor} was given too")
            options[number] = options.pop(tensor)
    return options


def _empty_lse(q: Tensor, return_lse: bool = False, **_: Any) -> Tensor:
    """Without `return_lse` it has no elements: asking for it always would rule out backends."""
    return q.new_empty(q.shape[:-1] if return_lse else 0, dtype=torch.float32)


def _attention(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Any:
    result = _record.attention(q, k, v, _join_scales(options))
    return result if options.get("return_lse") else (result, _empty_lse(q))


def _write_kv(
    k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor, **options: Any
) -> None:
    scales = _join_scales(options).get("k_scale"), options.get("v_scale")
    _core.write_kv(k, v, k_cache, v_cache, slots, *scales, options.get("validate", False))


def _rotary(
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    rotary_size: int | None = None,
    inplace: bool = False,
) -> tuple[Tensor, Tensor]:
    return _core.rotary(q, k, cos, sin, interleaved, rotary_size, inplace)


def _rotary_inplace(*operands: Any, **options: Any) -> None:
    options["inplace"] = True
    _rotary(*operands, **options)


# A fake checks nothing and takes any rank, so that the error for a bad call is the real one's.
def _fake_attention(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> tuple[Tensor, Tensor]:
    return q.new_empty((*q.shape[:-1], *v.shape[-1:])), _empty_lse(q, **options)


def _fake_merge(outs: list[Tensor], lses: list[Tensor]) -> tuple[Tensor, Tensor]:
    return outs[0].new_empty(outs[0].shape), _empty_lse(outs[0], return_lse=True)


def _fake_rotary(q: Tensor, k: Tensor, *tables: Tensor, **_: Any) -> tuple[Tensor, Tensor]:
    return q.new_empty(q.shape), q.new_empty(k.shape)


def _fake_write(*operands: Tensor, **_: Any) -> None:
    return None


_define(
    "attention",
    "Tensor q, Tensor k, Tensor v",
    ATTENTION_OPTIONS,
    "(Tensor, Tensor)",
    _attention,
    _fake_attention,
)
torch.library.register_vmap(
    "regard::attention", _vmap.attention_rule(list(ATTENTION_OPTIONS)), lib=_library
)
_define(
    "attention_into",
    "Tensor q, Tensor k, Tensor v, Tensor(a!) result",
    ATTENTION_OPTIONS,
    "Tensor",
    lambda q, k, v, result, **options: _attention(q, k, v, out=result, **options)[1],
    lambda q, k, v, result, **options: _empty_lse(q, **options),
    _functionalize.attention_into,
)
_define(
    "write_kv",
    "Tensor k, Tensor v, Tensor(a!) k_cache, Tensor(b!) v_cache, Tensor slots",
    _WRITE_OPTIONS,
    "()",
    _write_kv,
    _fake_write,
    _functionalize.write_kv,
)
_define(
    "_stage_kv",
    "Tensor k, Tensor v, Tensor k_cache, Tensor v_cache, Tensor slots",
    _WRITE_OPTIONS,
    "(Tensor, Tensor, Tensor, Tensor)",
    lambda *operands, **options: _functionalize.stage_kv(*operands, **_join_scales(options)),
    _functionalize.fake_stage_kv,
)
_define("merge", "Tensor[] outs, Tensor[] lses", {}, "(Tensor, Tensor)", _core.merge, _fake_merge)
_define(
    "rotary",
    "Tensor q, Tensor k, Tensor cos, Tensor sin",
    _ROTARY_OPTIONS,
    "(Tensor, Tensor)",
    _rotary,
    _fake_rotary,
)
_define(
    "rotary_inplace",
    "Tensor(a!) q, Tensor(b!) k, Tensor cos, Tensor sin",
    _ROTARY_OPTIONS,
    "()",
    _rotary_inplace,
    _fake_write,
    _functionalize.rotary_inplace,
)
_define(
    "_refuse_backward",
    "Tensor gradient",
    {},
    "Tensor",
    lambda gradient: refuse_backward(),
    lambda gradient: gradient.new_empty((), dtype=torch.float32),
)
