import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Final, Generic, TypeVar, final

from regard._backend import Bridge
from regard._options import Array, ArrayOrList, ArrayT, AttnType
from regard._reports import Capabilities, Plugin, Selection
from regard._workloads import Comparison, Tuning, Workload

_Result_co = TypeVar("_Result_co", covariant=True)
_Path = str | os.PathLike[str]

__version__: str
MAX_HEAD_SIZE: int

@final
class Config:
    """All that selection may look at. A dtype is a name, or a NumPy or PyTorch dtype."""

    head_size: Final[int]
    value_size: Final[int]
    num_heads: Final[int]
    num_kv_heads: Final[int]
    dtype: Final[str]
    kv_cache_dtype: Final[str]
    block_size: Final[int | None]
    attn_type: Final[AttnType]
    causal: Final[bool]
    vision: Final[bool]
    use_mla: Final[bool]
    has_sink: Final[bool]
    use_sparse: Final[bool]
    use_mm_prefix: Final[bool]
    has_window: Final[bool]
    has_softcap: Final[bool]
    has_alibi: Final[bool]
    has_mask: Final[bool]
    has_kv_scale: Final[bool]
    has_padding: Final[bool]
    return_lse: Final[bool]
    batch_invariant: Final[bool]
    unaligned: Final[bool]
    has_block_mask: Final[bool]
    has_sequence_alibi: Final[bool]
    def __init__(
        self,
        *,
        head_size: int,
        value_size: int | None = None,
        num_heads: int = 1,
        num_kv_heads: int | None = None,
        dtype: object = "float16",
        kv_cache_dtype: object = None,
        block_size: int | None = None,
        attn_type: AttnType | None = None,
        causal: bool | None = None,
        vision: bool = False,
        use_mla: bool = False,
        has_sink: bool = False,
        use_sparse: bool = False,
        use_mm_prefix: bool = False,
        has_window: bool = False,
        has_softcap: bool = False,
        has_alibi: bool = False,
        has_mask: bool = False,
        has_kv_scale: bool = False,
        has_padding: bool = False,
        return_lse: bool = False,
        batch_invariant: bool = False,
        unaligned: bool = False,
        has_block_mask: bool = False,
        has_sequence_alibi: bool = False,
    ) -> None: ...

class Sizes:
    """The multiples of `step` from `least` to `most`, or only the powers of two among them."""

    def __init__(
        self, *, step: int = 1, least: int = 1, most: int | None = None, powers_of_two: bool = False
    ) -> None: ...
    def __contains__(self, size: object) -> bool: ...

class Plan(Generic[_Result_co]):
    """A backend and schedule for one batch, made by `regard.plan`."""

    def __call__(
        self,
        q: Array,
        k: Array,
        v: Array,
        *,
        out: Array | None = None,
        workspace: Array | None = None,
        stream: object = None,
    ) -> _Result_co:
        """Run on arrays of the planned shapes and dtypes.

        `workspace` is a contiguous array of at least `workspace_bytes` bytes on q's device.
        Without one, the run finds its own.
        """
    def step(
        self,
        q: Array,
        k: Array,
        v: Array,
        new_k: Array,
        new_v: Array | None = None,
        *,
        cos: Array | None = None,
        sin: Array | None = None,
        positions: ArrayOrList | None = None,
        interleaved: bool = False,
        rotary_start: int = 0,
        out: Array | None = None,
        workspace: Array | None = None,
        stream: object = None,
    ) -> _Result_co:
        """Turn q and new_k, store new_k and new_v in the caches k and v, and run.

        Each query brings one key, which its sequence's length already counts. `cos` and `sin` are
        `[positions, pairs]`; a token's row is its key's number, unless `positions` gives another.
        """
    def prepare(self, *, stream: object = None) -> None:
        """Make the schedule for the runs that follow, and find the blocks that sequences share.

        From then on, call it whenever the lengths, offsets or block table change.
        """
    def follow(self, leader: Plan[Any]) -> None:
        """Run on the schedule of `leader`, which is prepared, and is prepared again for both.

        The plans may differ only in the values of `scale`, `softcap`, `sinks`, `alibi_slopes`,
        `k_scale` and `v_scale`.
        """
    @property
    def backend(self) -> str: ...
    @property
    def selection(self) -> Selection: ...
    @property
    def config(self) -> Config: ...
    @property
    def workspace_bytes(self) -> int: ...
    @property
    def description(self) -> str: ...

class Tuner:
    """Gathers a profile for one platform. include/regard/tune.hpp has the details.

    A profile tells paged layers from unpaged ones: to cover a cache both ways, tune the config
    once without a `block_size` and once with.
    """

    def __init__(self, platform: str | None, max_seconds: float) -> None: ...
    @property
    def platform(self) -> str: ...
    def steps(self, config: Config, window: Sequence[int]) -> int: ...
    def tune(
        self, config: Config, window: Sequence[int], on_step: Callable[[str], object]
    ) -> Tuning: ...
    def save(self, path: _Path) -> None: ...

def attention(q: Array, k: Array, v: Array, options: dict[str, Any]) -> Any: ...
def step(
    q: Array,
    k: Array,
    v: Array,
    new_k: Array,
    new_v: Array,
    cos: Array | None,
    sin: Array | None,
    interleaved: bool,
    cached: Array,
    options: dict[str, Any],
) -> Any: ...
def plan(q: Array, k: Array, v: Array, options: dict[str, Any]) -> Plan[Any]: ...
def xla_handler(on_gpu: bool) -> object: ...
def option_kinds() -> dict[str, str]: ...
def run_head_major(plan: Plan[ArrayT], q: Array, k: Array, v: Array) -> ArrayT | None: ...
def write_kv(
    k: Array,
    v: Array,
    k_cache: Array,
    v_cache: Array,
    slots: ArrayOrList,
    k_scale: float | ArrayOrList | None,
    v_scale: float | ArrayOrList | None,
    validate: bool,
    stream: object = None,
) -> None: ...
def merge(
    outs: Sequence[ArrayT], lses: Sequence[Array], stream: object = None
) -> tuple[ArrayT, ArrayT]: ...
def rotary(
    q: ArrayT,
    k: ArrayT,
    cos: Array,
    sin: Array,
    interleaved: bool,
    rotary_size: int | None,
    inplace: bool,
    stream: object = None,
) -> tuple[ArrayT, ArrayT]: ...
def draw_outline(call: object, arrays: tuple[Array | None, ...], unit: int, pitch: int) -> None: ...
def clear_blind_rows(out: Array, blind: Array) -> None: ...
def select(
    config: Config,
    platform: str | None,
    backend: str | None,
    without: Iterable[str] | None,
    profile: _Path | None,
) -> Selection: ...
def use_profile(path: _Path | None) -> None: ...
def backends(platform: str | None) -> dict[str, Capabilities]: ...
def platforms() -> dict[str, str]: ...
def load_plugin(path: _Path) -> Plugin: ...
def register_backend(bridge: Bridge) -> None: ...
def unregister_backend(name: str) -> None: ...
def backend_name(name: str, argument: str = "backend", vision: bool = False) -> str: ...
def stage(backend: str, platform: str) -> str: ...
def built_with_cuda() -> bool: ...
def measure(workload: Workload, dtype: str, platform: str, max_seconds: float) -> Comparison: ...
def check_workload(workload: Workload) -> None: ...
def cudnn_warm(q: Array, k: Array, v: Array, max_batch: int, options: dict[str, Any]) -> None: ...
def cudnn_plans_built() -> int: ...
def cudnn_add_library_directory(directory: bytes) -> None: ...
