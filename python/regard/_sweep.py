"""Random rows in the shapes that served models have, on which no list of rows can be fitted.

Results are compared from release to release by seed. A seed's rows depend on the order of the draws
below, also of those whose result a row does not use, so that order must stay as it is.
"""

import math
import random
from dataclasses import replace

from regard._workloads import Workload

ROWS = 150

# Rows take these groups in turn. A value that stands several times is that much more common.
_GROUPS = (
    *("encoder", "encoder", "masked", "cross"),
    *("prefill", "prefill", "decode", "decode", "mixed", "latent"),
)
_ENCODER_HEADS = (2, 4, 6, 8, 12, 12, 16, 16, 20, 24, 32)
_ENCODER_SIZES = (32, 40, 64, 64, 64, 72, 72, 80, 88, 96, 104, 112, 128, 128, 160)
_ENCODER_REACHES = (64, 128, 256)
_MASKS = ("bias", "bias", "key_gap", "segments")
_KV_HEADS = (1, 2, 2, 4, 4, 8, 8, 8)
_HEADS_TO_A_KV_HEAD = (1, 2, 4, 4, 5, 6, 7, 8, 8, 12, 16)
_DECODER_SIZES = (64, 64, 96, 128, 128, 128, 128, 128, 256, 256, 512)
_BLOCK_SIZES = (1, 16, 16, 16, 16, 32, 48, 64, 128, 256, 528)
_STEP_QUERIES = (1, 1, 1, 2, 4)
_DECODER_REACHES = (127, 1023, 4095)
_LATENT_HEADS = (8, 16, 32, 64, 128)

# A larger row is drawn again, so that a sweep takes minutes.
_MOST_OPERATIONS = 1.2e12
_MOST_KEY_ELEMENTS = 4e8
_FLOAT32_SLOWDOWN = 10


class _Dice(random.Random):
    def chance(self, probability: float) -> bool:
        return self.random() < probability

    def scale(self, least: int, most: int) -> int:
        """Draw a number whose logarithm is uniform."""
        return round(math.exp(self.uniform(math.log(least), math.log(most))))

    def lengths(self, batch: int, longest: int, *, ragged: bool) -> list[tuple[int, int]]:
        """Draw a batch, as pairs of a count and a length."""
        if batch == 1 or not ragged:
            return [(batch, longest)]
        return [(1, self.randint(1 + longest // 8, longest)) for _ in range(batch)]


def sweep_workloads(seed: int) -> dict[str, Workload]:
    """Return a seed's rows by name, which is the group and the row's number."""
    dice = _Dice(seed)
    rows: dict[str, Workload] = {}
    for number in range(ROWS):
        group = _GROUPS[number % len(_GROUPS)]
        draw = _encoder if group in ("encoder", "masked", "cross") else _decoder
        name = f"{group}-{number}"
        while not _is_affordable(row := draw(dice, name, group)):
            pass
        rows[name] = row
    return rows


def _is_affordable(row: Workload) -> bool:
    pairs = sum(count * queries * keys for count, queries, keys in row.seqs)
    tokens = sum(count * keys for count, _, keys in row.seqs)
    slowdown = _FLOAT32_SLOWDOWN if row.dtype == "float32" else 1
    return (
        4 * pairs * row.heads * row.head_size * slowdown < _MOST_OPERATIONS
        and tokens * row.kv_heads * row.head_size < _MOST_KEY_ELEMENTS
    )


def _encoder(dice: _Dice, name: str, group: str) -> Workload:
    heads = dice.choice(_ENCODER_HEADS)
    longest = dice.scale(32, 4096 if group == "masked" else 16384)
    size = dice.choice(_ENCODER_SIZES)
    tokens = dice.scale(512, 65536)
    batch = max(1, min(tokens // longest, 512))
    lengths = dice.lengths(batch, longest, ragged=group == "encoder" and dice.chance(0.5))
    seqs = [[count, length, length] for count, length in lengths]
    row = Workload(name, group, "encoder", heads, heads, size, seqs)

    if group == "masked":
        return replace(row, mask=dice.choice(_MASKS))
    if group == "cross":
        return replace(row, type="encoder_decoder", seqs=[[batch, longest, dice.scale(32, 2048)]])
    if len(seqs) == 1 and dice.chance(0.25):
        return replace(row, dtype="float32")
    if dice.chance(0.15):
        reach = dice.choice(_ENCODER_REACHES)
        return replace(row, window=(reach, reach))
    return row


def _decoder(dice: _Dice, name: str, group: str) -> Workload:
    kv_heads = dice.choice(_KV_HEADS)
    heads = kv_heads * dice.choice(_HEADS_TO_A_KV_HEAD)
    size = dice.choice(_DECODER_SIZES)
    block_size = dice.choice(_BLOCK_SIZES)
    seqs = _decoder_batch(dice, group)

    if group == "latent":
        heads = dice.choice(_LATENT_HEADS)
        return Workload(name, group, "decoder", heads, 1, 576, seqs, 512, block_size=64, mla=True)
    row = Workload(name, group, "decoder", heads, kv_heads, size, seqs, block_size=block_size)
    if dice.chance(0.2):
        row = replace(row, window=(dice.choice(_DECODER_REACHES), 0))
    if dice.chance(0.2):
        return replace(row, fp8=True)
    return replace(row, softcap=50.0) if dice.chance(0.08) else row


def _decoder_batch(dice: _Dice, group: str) -> list[list[int]]:
    queries = dice.choice(_STEP_QUERIES)
    cached = dice.choice((0, 0, dice.scale(256, 32768)))
    contexts = dice.lengths(dice.scale(1, 256), dice.scale(128, 32768), ragged=dice.chance(0.6))
    chunks = dice.lengths(dice.scale(1, 8), dice.scale(128, 8192), ragged=True)
    steps = [[count, queries, keys] for count, keys in contexts]
    prompts = [[count, length, cached + length] for count, length in chunks]
    if group == "prefill":
        return prompts
    return steps + prompts if group == "mixed" else steps
