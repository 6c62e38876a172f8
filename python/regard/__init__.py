"""Attention for inference: one call, on the fastest backend that fits."""

from regard import cudnn
from regard._api import attention, merge, plan, rotary, write_kv
from regard._core import Config, Plan, Sizes, __version__
from regard._options import Options
from regard._reports import Capabilities, Reason, Selection, Unsupported
from regard._selection import backends, platforms, select

__all__ = [
    "Capabilities",
    "Config",
    "Options",
    "Plan",
    "Reason",
    "Selection",
    "Sizes",
    "Unsupported",
    "__version__",
    "attention",
    "backends",
    "cudnn",
    "merge",
    "plan",
    "platforms",
    "rotary",
    "select",
    "write_kv",
]
