"""Runs problems on one backend, or sees that it refuses them as its capabilities say."""

import contextlib
import dataclasses
import math

import pytest
import torch

import regard

from . import compare, limits, memory, oracle

DTYPES = {
    "float64": torch.float64,
    "float32": torch.float32,
    "float16": torch.float16,
    "bfloat16": torch.bfloat16,
    "float8_e4m3": torch.float8_e4m3fn,
    "float8_e5m2": torch.float8_e5m2,
}
_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}

_OPTION_FEATURES = {
    "sinks": "sink",
    "indices": "sparse",
    "prefix_ranges": "mm_prefix",
    "window": "window",
    "softcap": "softcap",
    "alibi_slopes": "alibi",
    "mask": "mask",
    "block_mask": "block_mask",
    "block_mask_size": "block_mask",
    "k_scale": "kv_scale",
    "v_scale": "kv_scale",
    "seq_lens_q": "padding",
    "seq_starts": "padding",
    "seq_starts_q": "padding",
    "return_lse": "lse",
    "batch_invariant": "batch_invariant",
}

# Multiply-adds that take some hundredths of a second, with the oracle's share.
_REFERENCE_BUDGET = 1.5e6
_CPU_BUDGET = 5e7


class RefusedError(Exception):
    """The backend refused a problem, and rightly. This ends a test as passed."""


@contextlib.contextmanager
def poisoned_allocations():
    """`torch.empty` fills with NaN in this mode, which reaches the arrays that Regard allocates."""
    before = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode("warn")
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(before)


def _work(q_lens, k_lens, heads, size):
    return 2 * heads * size * sum(q * k for q, k in zip(q_lens, k_lens, strict=True))


def _differs_by_row(slopes):
    is_table = isinstance(slopes, torch.Tensor) and slopes.dim() == 2
    return is_table and len(slopes) != 1 and slopes.stride(0) != 0


def _as_pair(result):
    return result if isinstance(result, tuple) else (result, None)


def _by_reference(problem):
    def widened(array):
        return array.cpu() if array.element_size() == 1 else array.cpu().double()

    options = {
        name: value.cpu() if isinstance(value, torch.Tensor) else value
        for name, value in problem.options.items()
    }
    options |= {"backend": "reference", "return_lse": True}
    results = regard.attention(*map(widened, problem.arrays), **options)
    return tuple(result.double().to(problem.q.device) for result in results)


@dataclasses.dataclass(frozen=True)
class Backend:
    name: str
    capabilities: object

    @property
    def device(self):
        return self.capabilities.device

    def fit(self, q_lens, k_lens=None, *, heads, size):
        """(q_lens, k_lens), shortened in proportion where the CPU would take too long."""
        k_lens = q_lens if k_lens is None else k_lens
        budget = _REFERENCE_BUDGET if self.name == "reference" else _CPU_BUDGET
        ratio = math.sqrt(budget / max(1, _work(q_lens, k_lens, heads, size)))
        if self.device != "cpu" or ratio >= 1:
            return list(q_lens), list(k_lens)
        return tuple([math.ceil(n * ratio) for n in lengths] for lengths in (q_lens, k_lens))

    def missing(self, problem, out):
        """The codes of the reasons that the backend must give for refusing; often none."""
        q, k, v = problem.arrays
        options, offered = problem.options, self.capabilities
        attn_type = options.get("attn_type", "decoder" if options.get("causal") else "encoder")
        is_decoder, paged = attn_type == "decoder", "block_table" in options
        size, value_size = q.shape[-1], v.shape[-1]
        needs = {_OPTION_FEATURES[name]: True for name in options.keys() & _OPTION_FEATURES}
        needs |= {
            "sequence_alibi": _differs_by_row(options.get("alibi_slopes")),
            "lse": options.get("return_lse", False),
            "window": options.get("window", (-1, -1)) != (-1, -1),
            "causal_override": options.get("causal", is_decoder) != is_decoder,
            "value_size": value_size != size,
            "mla": paged and value_size < size and v.data_ptr() == k.data_ptr(),
            "unaligned": not all(map(memory.has_aligned_rows, (q, k, v, out))),
        }

        def sizes(latent):
            return latent if needs["mla"] and latent != regard.Sizes(most=0) else offered.head_sizes

        fits = {
            "attn_type": attn_type in offered.attn_types,
            "dtype": _DTYPE_NAMES[q.dtype] in offered.dtypes,
            "kv_cache_dtype": k.dtype == q.dtype
            or _DTYPE_NAMES[k.dtype] in offered.kv_cache_dtypes,
            "head_size": size in sizes(offered.latent_head_sizes),
            "value_size": value_size == size or value_size in sizes(offered.latent_value_sizes),
            "block_size": not paged or k.shape[1] in offered.block_sizes,
        }
        lacking = {feature for feature, needed in needs.items() if needed} - offered.features
        return lacking | {code for code, fit in fits.items() if not fit}

    def options_for(self, problem, out):
        """The options that force this backend, with the log-sum-exp if it offers one.

        If it does not offer what the problem needs, checks the refusal and raises `RefusedError`.
        """
        offers_lse = "lse" in self.capabilities.features
        options = {"backend": self.name, "return_lse": offers_lse} | problem.options
        missing = self.missing(problem, out)
        declined = None if missing else limits.plan_time_refusal(self.name, problem)
        if not missing and not declined and not self.declines(problem, out, options):
            return options
        if not missing:
            declined = limits.ADAPTERS_DECLINE.get(self.name, declined)
        with pytest.raises(regard.Unsupported, match=declined) as refusal:
            regard.attention(*problem.arrays, out=out, **options)
        codes = {reason.code for reason in refusal.value.selection.rejected[self.name]}
        assert codes == (missing or {"plan_failed"})
        assert out.isnan().all()
        raise RefusedError(self.name)

    def declines(self, problem, out, options):
        if self.name in limits.BUILT_IN:
            return False
        try:
            regard.plan(*problem.arrays, out=out, **options)
        except ValueError as error:  # Some tests bring bad indices on purpose.
            return isinstance(error, regard.Unsupported)
        return False

    def plan(self, problem, out=None):
        plan = regard.plan(*problem.arrays, out=out, **self.options_for(problem, problem.new_out()))
        assert plan.backend == self.name
        return plan

    def run(self, problem):
        """(out, lse), written over NaN, with the memory around `out` left alone."""
        out = problem.new_out()
        options = self.options_for(problem, out)
        with poisoned_allocations():
            result, lse = _as_pair(regard.attention(*problem.arrays, out=out, **options))
        assert result.data_ptr() == out.data_ptr()
        assert memory.stray_writes(out) == 0, str(problem)
        return out, lse

    def expected(self, problem):
        """From `reference` in float64; from the oracle to judge `reference`, or when large."""
        q, k, _ = problem.arrays
        spans = oracle.spans(q, k, problem.options)
        lengths = ([span[side][1] for span in spans] for side in (0, 1))
        if self.name == "reference" or _work(*lengths, *q.shape[-2:]) > _REFERENCE_BUDGET:
            return oracle.attend(*problem.arrays, problem.options)
        return _by_reference(problem)

    def verify(self, problem, result, largest_score=0):
        try:
            compare.assert_matches(_as_pair(result), self.expected(problem), largest_score)
        except AssertionError as failure:
            raise AssertionError(f"{failure}\n{problem}") from None

    def check(self, problem, largest_score=0):
        """Runs the problem, compares with float64 and returns (out, lse)."""
        result = self.run(problem)
        self.verify(problem, result, largest_score)
        return result

    def prepared(self, problem):
        # A plan of cudnn's is for one layout of the result.
        plan = self.plan(problem, problem.new_out() if self.name == "cudnn" else None)
        plan.prepare()
        return plan

    def run_plan(self, plan, problem):
        """As `run`, in a workspace that holds NaN."""
        out = problem.new_out()
        dirty = torch.full((plan.workspace_bytes,), 0xFF, dtype=torch.uint8, device=self.device)
        with poisoned_allocations():
            _, lse = _as_pair(plan(*problem.arrays, out=out, workspace=dirty))
        assert memory.stray_writes(out) == 0, str(problem)
        return out, lse

    def check_prepared(self, problem):
        result = self.run_plan(self.prepared(problem), problem)
        self.verify(problem, result)
        return result

    def record(self, work):
        """Something to call that repeats `work`: on a GPU, a graph captured on a side stream."""
        if self.device == "cpu":
            return work
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=torch.cuda.Stream()):
            work()
        return graph.replay
