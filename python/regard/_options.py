"""The types of arrays and options."""

from collections.abc import Sequence
from typing import Any, Literal, Protocol, TypeAlias, TypedDict, TypeVar


class Array(Protocol):
    """A NumPy array, a PyTorch tensor or any other array with DLPack."""

    @property
    def __dlpack__(self) -> Any: ...


ArrayT = TypeVar("ArrayT", bound=Array)
ArrayOrList: TypeAlias = Array | Sequence[Any]
AttnType: TypeAlias = Literal["decoder", "encoder", "encoder_only", "encoder_decoder"]


class Options(TypedDict, total=False):
    """The keyword options of `attention` and `plan`, beside `return_lse`.

    None means left out. Arrays lie on q's device. A list is copied there, which a CUDA graph
    cannot capture. Query i of a sequence stands at position p = kv_len - q_len + i.

    Attributes:
        cu_seqlens_q: `[batch + 1]` offsets of ragged queries.
        cu_seqlens_k: `[batch + 1]` offsets of ragged keys; by default `cu_seqlens_q`.
        seq_lens: `[batch]` key lengths, dense or paged.
        seq_lens_q: `[batch]` dense query lengths; the other rows of the result are zeros.
        seq_starts: `[batch]` dense keys skipped on the left.
        seq_starts_q: `[batch]` dense queries skipped on the left.
        block_table: `[batch, blocks]`; k and v are then `[blocks, block_size, kv_heads, size]`.
        attn_type: By default "decoder" if `causal`, else "encoder".
        causal: Key j is visible if j <= p. By default true only for "decoder".
        scale: By default `head_size ** -0.5`.
        window: `(left, right)`: keys p - left to p + right, both included; -1 is unbounded.
        softcap: c in `c * tanh(score / c)`.
        alibi_slopes: `[heads]` or `[batch, heads]`; adds `-slope * abs(p - j)`.
        sinks: `[heads]`; a logit that joins only the softmax denominator.
        mask: Boolean (true is visible) or additive; broadcasts to `[batch, heads, q_len, kv_len]`.
        block_mask: Boolean, broadcasting to `[batch, heads, ceil(q_len / rows),
            ceil(kv_len / keys)]`; false hides the block.
        block_mask_size: Its `(rows, keys)`.
        prefix_ranges: `[batch, n, 2]`, half-open; tokens in one range see each other despite
            `causal` and `window`.
        indices: `[q_tokens, top_k]` key positions that each query sees; -1 is skipped.
        k_scale: real = stored × scale; a number or `[kv_heads]`.
        v_scale: Likewise.
        max_seqlen_q: An upper bound that helps planning.
        max_seqlen_k: Likewise.
        backend: Force this backend; if it does not fit, `Unsupported` is raised.
        vision: The call is a vision tower's, which has its own order of backends.
        out: Write the result here. A plan does so at each run that names no other `out`.
        batch_invariant: The same bits whatever else is in the batch.
        validate: Check indices that lie on a GPU, at the cost of a sync.
        stream: For GPU arrays that are not PyTorch's, a CUDA stream or its handle. The work goes
            there, and the call waits for nothing.
    """

    cu_seqlens_q: ArrayOrList | None
    cu_seqlens_k: ArrayOrList | None
    seq_lens: ArrayOrList | None
    seq_lens_q: ArrayOrList | None
    seq_starts: ArrayOrList | None
    seq_starts_q: ArrayOrList | None
    block_table: ArrayOrList | None
    attn_type: AttnType | None
    causal: bool | None
    scale: float | None
    window: tuple[int, int] | None
    softcap: float | None
    alibi_slopes: ArrayOrList | None
    sinks: ArrayOrList | None
    mask: ArrayOrList | None
    block_mask: ArrayOrList | None
    block_mask_size: tuple[int, int] | None
    prefix_ranges: ArrayOrList | None
    indices: ArrayOrList | None
    k_scale: float | ArrayOrList | None
    v_scale: float | ArrayOrList | None
    max_seqlen_q: int | None
    max_seqlen_k: int | None
    backend: str | None
    vision: bool
    out: Array | None
    batch_invariant: bool
    validate: bool
    stream: object
