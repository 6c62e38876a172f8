"""Every tile of `hopper` and `cuda`, forced, on hard scores and with each option that it declares.

A way is a tile with its keys whole or split. The conformance suite reaches only the ways that its
shapes make the fastest.
"""

import contextlib
import dataclasses

import pytest
import torch
from conformance import machine
from conformance.compare import assert_matches
from conformance.forests import Branch, lengths, planted, shared_columns, spare_block
from conformance.harness import Backend
from conformance.masks import visible
from conformance.problems import normal
from conformance.steps import EXTRAS, LATENT_SIZE, paged
from conformance.test_scores import PROFILES, add_to_scores

import regard
from regard._core import tiles

MULTIPROCESSORS = 132
WHOLE = 1 << 30  # Key tiles in a run.

# Several tiles of rows and of keys, with short last ones, and too few to fill a GPU unsplit.
Q_LENS, K_LENS = [333, 1, 0, 70, 3], [1100, 4099, 5, 70, 2300]


@dataclasses.dataclass(frozen=True)
class Way:
    backend: str
    name: str
    head_size: int
    value_size: int
    packed: bool

    @property
    def on_floats(self):
        return self.name.startswith("floats")

    @property
    def dtype(self):
        """The only one that it takes, if so."""
        return torch.float32 if self.name.startswith(("floats", "split")) else None

    def sequences(self, device, q_lens=Q_LENS, k_lens=K_LENS):
        torch.manual_seed(0)
        sizes = (150, 134) if self.on_floats else (self.head_size, self.value_size)
        kv_heads = 1 if sizes[0] == LATENT_SIZE else 2
        return normal(
            device, q_lens, k_lens, heads=4, kv_heads=kv_heads, size=sizes[0], value_size=sizes[1]
        )

    def problem(self, sequences, *extras, dtype=torch.bfloat16, **options):
        """Paged if the tile can be, in blocks that the copy engine loads."""
        options = {"layout": "paged" if self.packed else "ragged", "scale": 1 / 8} | options
        if self.name.startswith("fp8") and not {"e4m3", "e5m2"} & set(extras):
            options["kv_dtype"] = torch.float8_e4m3fn
        if self.name.startswith("masked") and "mask" not in options:
            options["mask"] = sequences.k.new_ones(max(sequences.k_lens), dtype=torch.bool)
        return paged(sequences, *extras, dtype=self.dtype or dtype, **options)

    def fits(self, problem):
        return self.name in listed(self.backend, problem)


def listed(backend, problem):
    return tiles.Candidates(backend, *problem.arrays, problem.options, [], MULTIPROCESSORS).names


WAYS = [
    Way(backend, tile["name"] + suffix, tile["head_size"], tile["value_size"], tile["packed"])
    for backend in ("hopper", "cuda")
    for tile in tiles.variants(backend)
    for suffix in ("", "+split")[: 1 + tile["packed"]]
]


@pytest.fixture(params=WAYS, ids=lambda way: f"{way.backend}-{way.name}")
def way(request):
    return request.param


@contextlib.contextmanager
def forced(name, cutting=None):
    tiles.force(name, cutting)
    try:
        yield
    finally:
        tiles.force("")


@pytest.fixture
def backend(way, why_no_gpu):
    """The way's backend, which takes that way or declines."""
    if why := why_no_gpu or machine.why_unavailable(way.backend):
        pytest.skip(why)
    capabilities = regard.backends("cuda")[way.backend]
    major, minor = torch.cuda.get_device_capability()
    if 10 * major + minor not in capabilities.compute_capabilities:
        pytest.skip(f"{way.backend} does not run on this GPU")
    if major < 8 and not way.on_floats:
        pytest.skip("this GPU has only the tile for floats")
    with forced(way.name):
        yield Backend(way.backend, capabilities)


def along_keys(sequences, profile):
    """Adds profile(x) to the score of the key that lies a fraction x along its sequence."""
    offsets = profile(torch.cat([torch.linspace(0, 1, n) for n in sequences.k_lens]))
    add_to_scores(sequences, offsets[:, None])
    return float(offsets.abs().max())


def peaked(sequences):
    sequences.q *= 6
    return 4 * 6 * sequences.q.shape[-1] ** 0.5 / 8


def values_with_a_mean(sequences):
    sequences.v += 3
    sequences.k[..., : sequences.v.shape[-1]] += 3 * (sequences.k.shape[-1] == LATENT_SIZE)
    return 40


# Each changes the sequences, and returns how large a score gets.
HARD_SCORES = {
    "peaked": peaked,
    "rising": lambda s: along_keys(s, PROFILES["rising"]),
    "creeping": lambda s: along_keys(s, PROFILES["creeping"]),
    "sink_first": lambda s: along_keys(s, lambda x: 18.0 * (x == 0)),
    "sink_last": lambda s: along_keys(s, lambda x: 80.0 * (x == 1)),
    "common_offset": lambda s: along_keys(s, PROFILES["very_positive"]),
    "values_with_a_mean": values_with_a_mean,
}


def test_no_way_is_left_out(way):
    """The problem of the tests below fits the way, and can go no way that they lack."""
    problem = way.problem(way.sequences("cpu"))
    tested = {other.name for other in WAYS if other.backend == way.backend}
    assert way.name in set(listed(way.backend, problem)) <= tested


def test_ways_have_distinct_names():
    assert len({(way.backend, way.name) for way in WAYS}) == len(WAYS)


def test_a_plan_takes_the_forced_way(way, backend):
    plan = backend.plan(way.problem(way.sequences("cuda")))
    name, _, split = way.name.partition("+")
    assert plan.description.startswith(f"tile {name},")
    assert ("keys split" in plan.description) == bool(split)


@pytest.mark.parametrize("scores", HARD_SCORES)
@pytest.mark.parametrize(
    ("dtype", "causal"),
    [(torch.float16, False), (torch.bfloat16, True)],
    ids=["f16", "bf16_causal"],
)
def test_hard_scores(way, backend, scores, dtype, causal):
    sequences = way.sequences("cuda")
    largest_score = HARD_SCORES[scores](sequences)
    if way.name.startswith("fp8"):
        sequences.k.clamp_(-448, 448)
    backend.check(way.problem(sequences, dtype=dtype, causal=causal), largest_score)


@pytest.mark.parametrize("power", [-40, 40])
def test_bfloat16_queries_that_float16_cannot_hold(way, backend, power):
    """Some tiles multiply an fp8 cache in float16."""
    sequences = way.sequences("cuda", [1, 3, 20], [700, 90, 300])
    sequences.q *= 2.0**power
    problem = way.problem(sequences, scale=2.0**-power / 8)
    with forced(way.name if way.fits(problem) else way.name.removesuffix("+split")):
        backend.check(problem)


@pytest.mark.parametrize(
    ("q_lens", "k_lens"),
    [([2], [5000]), ([1] * 6, [90, 1, 64, 0, 128, 33]), ([5, 1, 150] * 120, [150, 300, 151] * 120)],
    ids=["one_sequence", "short_step", "more_items_than_blocks"],
)
def test_each_kind_of_schedule(way, backend, q_lens, k_lens):
    problem = way.problem(way.sequences("cuda", q_lens, k_lens))
    whole = way.name.removesuffix("+split")
    with forced(way.name if way.fits(problem) else whole):  # Short keys cannot be split.
        backend.check(problem)
        backend.check_prepared(problem)


def cuts_ahead(way):
    return way.name.endswith("+split") and not way.name.startswith("lean")


@pytest.mark.parametrize("strips", [False, True], ids=["tiles", "strips"])
@pytest.mark.parametrize("run", [1, 6, 20, WHOLE])
@pytest.mark.parametrize(
    "way", list(filter(cuts_ahead, WAYS)), ids=lambda way: f"{way.backend}-{way.name}"
)
def test_each_cutting_of_a_prepared_step(way, backend, run, strips):
    """The shortest runs leave some plans no room, and those keep their keys whole."""
    if strips and "direct" not in way.name:
        pytest.skip("this tile has no strips")
    problem = way.problem(way.sequences("cuda", [21, 1, 0, 70, 9], [1100, 4099, 5, 70, 700]))
    with forced(way.name, (run, strips)):
        backend.check_prepared(problem)


@pytest.mark.parametrize("extra", ["plain", "window", "e4m3", "strips"])
def test_shared_blocks_are_read_through_one_row_of_the_table(way, backend, extra):
    """So once the plan is prepared, the others' entries for them may lead to NaN."""
    if way.name.startswith(("plain", "lean", "masked")):
        pytest.skip("this tile shares no keys")
    if extra == "strips":
        tiles.force(way.name, (6, True))
        extra = "plain"
    system = ("system", 1536)
    branches = [Branch((system, (n % 2, 768)), 5 + 7 * n, 1 + n // 10) for n in range(20)]
    branches += [Branch((("other", 1280),), 90), Branch(own=300)] * 2
    sequences = way.sequences(backend.device, *zip(*lengths(branches), strict=True))
    options = {"dtype": way.dtype} if way.dtype else {}
    problem = planted(sequences, branches, extra, scale=1 / 8, **options)
    if not way.fits(problem):
        pytest.skip("this tile does not take the option")
    plan, want = backend.prepared(problem), backend.expected(problem)
    if extra != "window":
        for members, columns in shared_columns(branches, 16).values():
            problem.options["block_table"][members[1:], columns] = spare_block(problem)
    assert_matches(backend.run_plan(plan, problem), want)


def with_mask(way, sequences):
    bias = torch.randn(1, 4, max(Q_LENS), max(K_LENS), device="cuda")
    return way.problem(sequences, mask=bias, layout="paged_dense" if way.packed else "dense")


def with_bias(way, sequences, spare):
    """In the queries' dtype, with rows that begin on 16 bytes or anywhere."""
    shape = 4, max(Q_LENS), max(K_LENS) + spare
    return way.problem(
        sequences, mask=torch.randn(shape, device="cuda").to(way.dtype or torch.bfloat16)
    )


def with_hidden_tiles(way, _sequences):
    sequences = way.sequences("cuda", [2200, 1, 70], K_LENS[1:4])
    return way.problem(sequences, mask=visible("stripes", 2200, 4099, "cuda"), causal=False)


OPTIONS = {name: lambda way, s, name=name: way.problem(s, name) for name in EXTRAS} | {
    "mask": with_mask,
    "aligned_bias": lambda way, s: with_bias(way, s, 5),
    "unaligned_bias": lambda way, s: with_bias(way, s, 0),
    "hidden_tiles": with_hidden_tiles,
    "gathered": lambda way, s: way.problem(s, layout="paged", block_size=7),
    "batch_invariant": lambda way, s: way.problem(s, batch_invariant=True),
}


@pytest.mark.parametrize("option", OPTIONS)
def test_an_option_is_applied_or_refused(way, backend, option):
    problem = OPTIONS[option](way, way.sequences("cuda"))
    if way.fits(problem):
        backend.check(problem)
        backend.check_prepared(problem)
    else:
        with pytest.raises(regard.Unsupported):
            regard.attention(*problem.arrays, backend=way.backend, **problem.options)
