"""Samples several answers to one prompt from a small random decoder, on a paged cache.

    python examples/paged_decoding.py

The prompt's keys are stored once, and every answer's row of the block table begins with their
blocks. `prepare` finds that, and `step` turns, stores and attends in one call a layer.
"""

import itertools

import torch
from torch import Tensor

import regard

LAYERS, HEADS, KV_HEADS, SIZE, VOCABULARY = 2, 8, 2, 64, 500
BLOCK_SIZE, PROMPT, ANSWERS, NEW_TOKENS = 16, 512, 6, 24
WIDTH = HEADS * SIZE


class Decoder:
    """Attention layers with random weights, and a cache of `blocks` blocks for each."""

    def __init__(self, blocks: int, dtype: torch.dtype) -> None:
        self.embedding = torch.randn(VOCABULARY, WIDTH, dtype=dtype)
        self.projections = torch.randn(LAYERS, WIDTH, (HEADS + 2 * KV_HEADS) * SIZE, dtype=dtype)
        self.projections /= WIDTH**0.5
        self.caches = torch.empty(LAYERS, 2, blocks, BLOCK_SIZE, KV_HEADS, SIZE, dtype=dtype)
        angles = torch.arange(PROMPT + NEW_TOKENS)[:, None] * torch.logspace(0, -4, SIZE // 2)
        self.cos, self.sin = angles.cos(), angles.sin()

    def plan(self, tokens: int, **sequences: Tensor) -> "regard.Plan[Tensor]":
        """For batches of this many tokens, which these arrays describe."""
        q = self.embedding.new_empty(tokens, HEADS, SIZE)
        return regard.plan(q, *self.caches[0], causal=True, **sequences)

    def forward(self, plan: "regard.Plan[Tensor]", tokens: Tensor) -> Tensor:
        """The logits of the token after each of these."""
        plan.prepare()  # Once for all layers.
        x = self.embedding[tokens]
        for projection, (k_cache, v_cache) in zip(self.projections, self.caches, strict=True):
            qkv = (x @ projection).unflatten(1, (-1, SIZE))
            q, k, v = qkv.split([HEADS, KV_HEADS, KV_HEADS], dim=1)
            x = x + plan.step(q, k_cache, v_cache, k, v, cos=self.cos, sin=self.sin).flatten(1)
        return x @ self.embedding.T / WIDTH


def serve(dtype: torch.dtype) -> tuple[Decoder, Tensor, Tensor]:
    """The model, the [answers, tokens] with their prompt, and the logits after the last."""
    shared, own = PROMPT // BLOCK_SIZE, -(-NEW_TOKENS // BLOCK_SIZE)
    free = itertools.count(shared)
    table = torch.tensor([[*range(shared), *itertools.islice(free, own)] for _ in range(ANSWERS)])
    model = Decoder(next(free), dtype)

    tokens = torch.randint(VOCABULARY, (PROMPT,))
    prefill = model.plan(PROMPT, block_table=table[:1], seq_lens=torch.tensor([PROMPT]))
    logits = model.forward(prefill, tokens)[-1].expand(ANSWERS, -1)
    tokens = tokens.expand(ANSWERS, -1)

    # One plan serves every step: it reads these arrays, which change in place.
    lengths, offsets = torch.full((ANSWERS,), PROMPT), torch.arange(ANSWERS + 1)
    decode = model.plan(ANSWERS, block_table=table, seq_lens=lengths, cu_seqlens_q=offsets)
    for _ in range(NEW_TOKENS):
        new = torch.multinomial(logits.float().softmax(-1), 1)
        tokens = torch.cat([tokens, new], dim=1)
        lengths += 1
        logits = model.forward(decode, new[:, 0])
    print(f"{decode.backend}: {decode.description}")
    return model, tokens, logits


def main() -> None:
    """Runs on the GPU if Regard can, and prints each answer's tokens."""
    on_gpu = torch.cuda.is_available() and "cuda:0" in regard.platforms()
    with torch.device("cuda" if on_gpu else "cpu"):
        _, tokens, _ = serve(torch.float16 if on_gpu else torch.float32)
    for answer in tokens[:, PROMPT:].tolist():
        print(*answer)


if __name__ == "__main__":
    main()
