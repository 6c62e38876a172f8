"""Small rows of every kind."""

from pathlib import Path

from regard._workloads import Workload

ROOT = Path(__file__).resolve().parents[3]

STEP = {"type": "decoder", "block_size": 8, "seqs": [[2, 3, 40], [1, 1, 17]]}
KINDS = {
    "fused": {"fused_qkv": True, "value_size": 16},
    "window": {"window": [3, 5]},
    "cross": {"type": "encoder_decoder", "seqs": [[2, 5, 11]]},
    "more-queries": {"type": "decoder", "seqs": [[1, 9, 4]]},
    "paged": STEP,
    "latent": STEP | {"mla": True, "value_size": 16},
    "fp8": STEP | {"fp8": True},
    "prefix": STEP | {"shared_prefix": [1, 16]},
    "softcap": {"softcap": 5.0},
    "sinks": {"sinks": True},
    "alibi": STEP | {"alibi": True},
    "sparse": STEP | {"top_k": 20},
    "invariant": {"batch_invariant": True},
    "bias": {"mask": "bias", "seqs": [[2, 20, 30]]},
    "key_gap": {"mask": "key_gap", "seqs": [[2, 20, 90]]},
    "segments": {"mask": "segments", "fused_qkv": True, "seqs": [[2, 30, 30]]},
    "tree": STEP | {"mask": "tree", "seqs": [[2, 6, 20]]},
}


def small_row(**fields):
    plain = {"name": "row", "group": "test", "type": "encoder", "heads": 4, "kv_heads": 2}
    return Workload(**plain | {"head_size": 32, "seqs": [[2, 20, 20], [1, 9, 9]]} | fields)
