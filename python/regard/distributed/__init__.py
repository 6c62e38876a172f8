"""Attention over keys that are sharded across the ranks of a `torch.distributed` group.

A sequence's keys are its shards in rank order. A shard may have any length, and may be empty.
"""

from regard.distributed._decode import decode
from regard.distributed._prefill import prefill

__all__ = ["decode", "prefill"]
