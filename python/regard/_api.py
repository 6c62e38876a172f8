"""The public operations: their signatures and documentation. The extension does the work."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, TypeGuard, overload

from regard import _core, _record
from regard._core import Plan
from regard._options import Array, ArrayOrList, ArrayT, Options

if TYPE_CHECKING:
    from torch import Tensor
    from typing_extensions import Unpack


def _is_traced(first: object) -> TypeGuard[Tensor]:
    """Whether PyTorch is recording operators, and so would not see a call of the extension.

    The tests are for `torch.compile`; for `torch.export`, `make_fx` and fake tensors; for
    `torch.jit.trace`; and for `torch.vmap`. `torch.compile` follows this function, and the imports
    that it guards.
    """
    torch: Any = sys.modules.get("torch")
    return isinstance(first, getattr(torch, "Tensor", ())) and (
        torch.compiler.is_dynamo_compiling()
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._is_tracing()
        or torch._C._are_functorch_transforms_active()
    )


def _is_traced_by_jax(*arguments: object) -> bool:
    tracer = getattr(sys.modules.get("jax.core"), "Tracer", ())
    return any(isinstance(argument, tracer) for argument in arguments)


def _refuse_stream(stream: object) -> None:
    if stream is not None:
        raise ValueError("stream was given, but PyTorch's tensors follow torch.cuda.stream")


@overload
def attention(
    q: ArrayT, k: Array, v: Array, *, return_lse: Literal[False] = False, **options: Unpack[Options]
) -> ArrayT: ...
@overload
def attention(
    q: ArrayT, k: Array, v: Array, *, return_lse: Literal[True], **options: Unpack[Options]
) -> tuple[ArrayT, ArrayT]: ...
@overload
def attention(
    q: ArrayT, k: Array, v: Array, *, return_lse: bool, **options: Unpack[Options]
) -> ArrayT | tuple[ArrayT, ArrayT]: ...
def attention(q: Array, k: Array, v: Array, **options: Any) -> Any:
    """Compute attention on the best backend for q's device.

    Arrays are taken without a copy, at any strides, and the result is of q's kind. With PyTorch
    tensors on a GPU, the work goes on the current stream.

    Args:
        q: `[batch, tokens, heads, size]` (dense) or `[tokens, heads, size]` (ragged).
        k: Laid out as q, or `[blocks, block_size, kv_heads, size]` with `block_table`.
        v: Laid out as k; its last axis may differ.
        **options: Those of `regard.Options`, and `return_lse`.

    Returns:
        q's shape with v's last axis. With `return_lse=True`, a pair of that and the float32
        log-sum-exp, which lacks the last axis.

    Raises:
        TypeError: An option is unknown, or an argument has the wrong type or dtype.
        ValueError: A shape, an index or a value is wrong.
        Unsupported: No backend fits, or the forced one does not.
    """
    if _is_traced(q):
        from regard import _traced

        _refuse_stream(options.pop("stream", None))
        return _traced.attention(q, k, v, options)
    if "jax" in sys.modules and _is_traced_by_jax(q, k, v, *options.values()):
        from regard import _jax

        return _jax.attention(q, k, v, options)
    return (_record if _record.open_records else _core).attention(q, k, v, options)


@overload
def plan(
    q: ArrayT, k: Array, v: Array, *, return_lse: Literal[False] = False, **options: Unpack[Options]
) -> Plan[ArrayT]: ...
@overload
def plan(
    q: ArrayT, k: Array, v: Array, *, return_lse: Literal[True], **options: Unpack[Options]
) -> Plan[tuple[ArrayT, ArrayT]]: ...
@overload
def plan(
    q: ArrayT, k: Array, v: Array, *, return_lse: bool, **options: Unpack[Options]
) -> Plan[ArrayT | tuple[ArrayT, ArrayT]]: ...
def plan(q: Array, k: Array, v: Array, **options: Any) -> Plan[Any]:
    """Check and select once for a batch; call the result for each layer.

    It takes the arguments of `attention`. The plan keeps the option arrays, but not q, k or v,
    and reads them afresh at every run, so lengths may be changed in place. Planning and running
    can both be captured in a CUDA graph, and one plan may run on several threads at once.
    """
    return _core.plan(q, k, v, options)


def write_kv(
    k: Array,
    v: Array,
    k_cache: Array,
    v_cache: Array,
    slots: ArrayOrList,
    *,
    k_scale: float | ArrayOrList | None = None,
    v_scale: float | ArrayOrList | None = None,
    validate: bool = False,
    stream: object = None,
) -> None:
    """Write new keys and values into a paged cache.

    Args:
        k: `[tokens, kv_heads, size]`.
        v: Likewise.
        k_cache: `[blocks, block_size, kv_heads, size]`, of k's dtype or fp8.
        v_cache: Likewise.
        slots: `[tokens]`: `block * block_size + offset`; -1 skips the token.
        k_scale: stored = real / scale; a number or `[kv_heads]`.
        v_scale: Likewise.
        validate: Check slots that lie on a GPU, at the cost of a sync.
        stream: As for `attention`.
    """
    if _is_traced(k):
        from regard import _traced

        _refuse_stream(stream)
        _traced.write_kv(
            k, v, k_cache, v_cache, slots, k_scale=k_scale, v_scale=v_scale, validate=validate
        )
    else:
        _core.write_kv(k, v, k_cache, v_cache, slots, k_scale, v_scale, validate, stream)


def merge(
    outs: Sequence[ArrayT], lses: Sequence[Array], *, stream: object = None
) -> tuple[ArrayT, ArrayT]:
    """Join attention over disjoint sets of keys, and return `(out, lse)` over all of them.

    A part whose log-sum-exp is -inf adds nothing. `stream` is as for `attention`.
    """
    if isinstance(outs, (list, tuple)) and len(outs) > 0 and _is_traced(outs[0]):
        from regard import _traced

        _refuse_stream(stream)
        return _traced.merge(outs, lses)
    return _core.merge(outs, lses, stream)


def rotary(
    q: ArrayT,
    k: ArrayT,
    cos: Array,
    sin: Array,
    *,
    interleaved: bool = False,
    rotary_size: int | None = None,
    inplace: bool = False,
    stream: object = None,
) -> tuple[ArrayT, ArrayT]:
    """Apply the rotary position embedding to q and k in one pass, and return both.

    In each head, pair i, `(x, y)`, becomes `(x cos[i] - y sin[i], y cos[i] + x sin[i])`, computed
    in at least float32 and rounded once.

    Args:
        q: `[batch, tokens, heads, size]` or `[tokens, heads, size]`.
        k: As q, with any number of heads.
        cos: `[tokens, rotary_size / 2]`, of any float dtype; for a dense q it may have a batch
            axis too. transformers' tables hold each angle twice: pass their first half.
        sin: Likewise.
        interleaved: Pair i is elements `2i` and `2i + 1`, not `i` and `i + rotary_size / 2`.
        rotary_size: How many leading elements of a head turn; by default all.
        inplace: Overwrite q and k, and return them.
        stream: As for `attention`.
    """
    if _is_traced(q):
        from regard import _traced

        _refuse_stream(stream)
        return _traced.rotary(
            q, k, cos, sin, inplace, interleaved=interleaved, rotary_size=rotary_size
        )
    return _core.rotary(q, k, cos, sin, interleaved, rotary_size, inplace, stream)
