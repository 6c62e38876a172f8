"""Ways of laying arrays out in memory. Whatever lies around and between the elements is NaN."""

import math

import torch

ALIGNED = ("contiguous", "fused", "head_major", "spaced")
EXPANDED = ("shared_heads", "shared_tokens", "shared_outer")
UNALIGNED = ("odd_address", "odd_rows", "every_other_channel", "channel_major")

# Elements on either side of an array: a multiple of 16 bytes in every dtype.
_MARGIN = 256


def _nans(shape, dtype, device, shift=0):
    count = math.prod(shape)
    buffer = torch.full((count + 2 * _MARGIN,), math.nan, dtype=dtype, device=device)
    return buffer[_MARGIN + shift : _MARGIN + shift + count].view(shape)


def allocate(shape, dtype, device, style="contiguous"):
    """An array of NaN with axes [..., tokens, heads, size]."""
    *outer, tokens, heads, size = shape
    match style:
        case "head_major":
            return _nans((*outer, heads, tokens, size), dtype, device).transpose(-3, -2)
        case "spaced":
            wider = _nans((*outer, tokens + 3, heads + 1, size + 16), dtype, device)
            return wider[..., :tokens, :heads, :size]
        case "odd_address":
            return _nans(shape, dtype, device, shift=1)
        case "odd_rows":
            return _nans((*outer, tokens, heads, size + 3), dtype, device)[..., :size]
        case "every_other_channel":
            return _nans((*outer, tokens, heads, 2 * size), dtype, device)[..., ::2]
        case "channel_major":
            return _nans((*outer, size, heads, tokens), dtype, device).transpose(-3, -1)
    return _nans(shape, dtype, device)


def _fuse(arrays, dtype):
    """Slices of one projection's output, side by side in each token's row."""
    widths = [array.shape[-2] * array.shape[-1] for array in arrays]
    row = _nans((*arrays[0].shape[:-2], sum(widths)), dtype, arrays[0].device)
    return [
        part.unflatten(-1, array.shape[-2:]).copy_(array)
        for part, array in zip(row.split(widths, -1), arrays, strict=True)
    ]


def _share(array, dtype, style):
    """One axis gets stride 0, so all along it repeats its first entry, which is made finite."""
    axis = {"shared_heads": -2, "shared_tokens": -3, "shared_outer": 0}[style]
    if array.numel() == 0:
        return array.to(dtype)
    first = array.narrow(axis, 0, 1).nan_to_num(0.5, 0.5, 0.5)
    return allocate(first.shape, dtype, array.device).copy_(first).expand(array.shape)


def store(q, k, v, dtype, kv_dtype, style):
    """Copies of q, k and v, rounded to their dtypes and laid out in `style`."""

    def alone(array, dtype):
        return allocate(array.shape, dtype, array.device, style).copy_(array)

    if style == "fused":
        if dtype == kv_dtype and q.shape[:-2] == k.shape[:-2]:
            return _fuse([q, k, v], dtype)
        return alone(q, dtype), *_fuse([k, v], kv_dtype)
    if style in EXPANDED:
        # Queries that are all alike would hide a wrong row, so q repeats only across a batch.
        shares_q = style == "shared_outer" and q.dim() == 4
        q = _share(q, dtype, style) if shares_q else alone(q, dtype)
        return q, _share(k, kv_dtype, style), _share(v, kv_dtype, style)
    return alone(q, dtype), alone(k, kv_dtype), alone(v, kv_dtype)


def has_aligned_rows(array):
    """Whether each row is contiguous and starts on a 16-byte boundary."""
    if array.numel() == 0:
        return True
    *outer, (size, step) = zip(array.shape, array.stride(), strict=True)
    steps = [stride * array.element_size() for extent, stride in outer if extent > 1]
    return (size == 1 or step == 1) and all(n % 16 == 0 for n in [array.data_ptr(), *steps])


def stray_writes(array):
    """How many elements around an array from `allocate` are no longer NaN."""
    whole = array.as_strided((array.untyped_storage().nbytes() // array.element_size(),), (1,), 0)
    return int((~whole.isnan()).sum() - (~array.isnan()).sum())
