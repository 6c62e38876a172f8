"""Attention for inference: one call, on the fastest backend that fits."""

from regard import cudnn
from regard._api import attention, merge, plan, rotary, write_kv
from regard._backend import Backend
from regard._core import Config, Plan, Sizes, __version__
from regard._enable import disable, enable
from regard._options import Options
from regard._plugins import load_plugin, register_backend, unregister_backend
from regard._record import record
from regard._reports import Capabilities, Declined, Device, Plugin, Reason, Selection, Unsupported
from regard._selection import backends, platforms, select, use_profile

__all__ = [
    "Backend",
    "Capabilities",
    "Config",
    "Declined",
    "Device",
    "Options",
    "Plan",
    "Plugin",
    "Reason",
    "Selection",
    "Sizes",
    "Unsupported",
    "__version__",
    "attention",
    "backends",
    "cudnn",
    "disable",
    "enable",
    "load_plugin",
    "merge",
    "plan",
    "platforms",
    "record",
    "register_backend",
    "rotary",
    "select",
    "unregister_backend",
    "use_profile",
    "write_kv",
]
