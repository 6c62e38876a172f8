"""What counts as the same result."""

import math

import torch

# The contract's bounds on ‖out - ref‖ / ‖ref‖.
TOLERANCES = {torch.float64: 1e-12, torch.float32: 1e-5, torch.float16: 1e-3, torch.bfloat16: 5e-3}

# With fewer elements than this, one unlucky rounding or cancellation decides the norm.
_ENOUGH_ELEMENTS = 256


def _fail_at(wrong, what, got, want):
    if wrong.any():
        places = wrong.nonzero()
        first = tuple(places[0].tolist())
        raise AssertionError(
            f"{what} is wrong in {len(places)} of {wrong.numel()} rows, from {first} to "
            f"{tuple(places[-1].tolist())}; the first has {got[first].flatten()[:4].tolist()}, "
            f"not {want[first].flatten()[:4].tolist()}"
        )


def assert_matches(got, want, largest_score=0):
    """Compares (out, lse) with float64 results; a backend's `lse` may be None.

    The contract bounds the error of the whole. Each row has a looser bound too, so that one wrong
    row cannot hide among thousands. Scores far from 0 lose digits in float32, which
    `largest_score` allows for.
    """
    (out, lse), (want_out, want_lse) = got, want
    tolerance = TOLERANCES[out.dtype] + 1e-6 * largest_score
    assert out.shape == want_out.shape
    errors = (out.double() - want_out).norm(dim=-1)
    norms = want_out.norm(dim=-1)
    allowed = 4 * tolerance * (norms + 0.1 * math.sqrt(out.shape[-1]))
    sees_nothing = want_lse == -math.inf
    _fail_at(~(errors <= allowed.masked_fill(sees_nothing, 0)), "out", out, want_out)
    if want_out.count_nonzero() >= _ENOUGH_ELEMENTS:
        assert float(errors.norm() / norms.norm()) < tolerance
    if lse is not None:
        assert (lse.dtype, lse.shape) == (torch.float32, want_lse.shape)
        close = torch.isclose(lse.double(), want_lse, rtol=2e-6, atol=max(tolerance, 1e-6))
        _fail_at(~close, "lse", lse, want_lse)


def assert_rows(out, values):
    """Every channel of row i of `out`, which has one head, is values[i]."""
    want = torch.tensor(values, dtype=torch.float64)[:, None].expand(-1, out.shape[-1])
    got = out.cpu().double().reshape(-1, out.shape[-1])
    torch.testing.assert_close(got, want, rtol=max(TOLERANCES[out.dtype], 1e-4), atol=0)


def assert_same_bits(first, second):
    for a, b in zip(first, second, strict=True):
        if a is not None:
            integers = {2: torch.int16, 4: torch.int32, 8: torch.int64}[a.element_size()]
            differing = int((a.view(integers) != b.view(integers)).sum())
            assert differing == 0
