"""Pretrained models give the stock backend's results."""

import numpy as np
import pytest
from engine import assert_same_embeddings, assert_same_text, run, run_both

pytestmark = pytest.mark.cpu

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLLM_LAYERS = 30
STORY = (
    "The lighthouse stood on a rock two miles from the harbour. Its keeper, Marta, rowed ashore "
    "every Friday for bread, lamp oil and letters. In winter the sea was often too rough, and she "
    "lived on potatoes and salted fish. She kept a log of every ship that passed, with its flag, "
    "its heading and the hour. One night in March a small boat with no lights drifted towards the "
    "reef, and Marta rang the fog bell until her arms ached. "
)
FIRST = ["The capital of France is", "def fibonacci(n):\n", STORY + "The next morning"]
SECOND = [STORY + "Question: What did Marta buy on Fridays? Answer:", "One, two, three,"]
CHUNKED = {
    "enable_chunked_prefill": True,
    "enable_prefix_caching": True,
    "max_num_batched_tokens": 48,
    "max_model_len": 256,
    "block_size": 32,
    "sampling": {"max_tokens": 24},
}


@pytest.fixture(scope="module")
def stock_text():
    return run(SMOLLM, FIRST, SECOND, regard=False, **CHUNKED)


def test_generation_with_chunked_prefill_and_prefix_caching(stock_text):
    ours = run(SMOLLM, FIRST, SECOND, **CHUNKED)
    assert_same_text(ours, stock_text)
    assert "Paris" in ours.outputs[0].outputs[0].text

    assert set(ours.kinds) == {"decoder"}
    assert len(ours.calls) % SMOLLM_LAYERS == 0
    assert ours.outputs[len(FIRST)].num_cached_tokens >= 64
    steps = [list(zip(c.query_lengths, c.key_lengths, strict=True)) for c in ours.calls]
    first_round = steps[: 3 * SMOLLM_LAYERS]
    assert any(1 < new < keys for step in first_round for new, keys in step), "a second chunk"
    assert any(min(step)[0] == 1 < max(step)[0] for step in steps), "prefill beside decode"


def test_worker_processes_and_compilation_as_vllm_has_them_by_default(stock_text):
    ours = run(
        SMOLLM,
        FIRST,
        SECOND,
        environment={"VLLM_ENABLE_V1_MULTIPROCESSING": "1"},
        enforce_eager=False,
        **CHUNKED,
    )
    assert_same_text(ours, stock_text)


def test_speculative_decoding(stock_text):
    lookup = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 3}
    ours = run(SMOLLM, FIRST, SECOND, speculative_config=lookup, **CHUNKED)
    assert ours.tokens == stock_text.tokens
    assert any(4 in call.query_lengths for call in ours.calls), "a token and three guesses"


def test_bert_pooling():
    texts = [STORY, "A cat sat on the mat.", "Hi", STORY[:150]]
    ours, stock = run_both("sentence-transformers/all-MiniLM-L6-v2", texts, runner="pooling")
    assert_same_embeddings(ours, stock)
    assert ours.kinds == {"encoder_only": 6}
    assert len(set(ours.calls[0].query_lengths)) == len(texts)


def test_whisper():
    rate = 16_000
    time = np.arange(3 * rate) / rate
    sounds = [np.sin(2 * np.pi * 300 * time**2), np.random.default_rng(0).normal(size=rate)]
    prompts = [
        {
            "prompt": "<|startoftranscript|><|en|><|transcribe|><|notimestamps|>",
            "multi_modal_data": {"audio": ((0.2 * sound).astype(np.float32), rate)},
        }
        for sound in sounds
    ]
    ours, stock = run_both("openai/whisper-tiny", prompts, max_num_batched_tokens=4096)
    assert_same_text(ours, stock)
    assert ours.kinds == {"vision": 4, "decoder": 4 * 12, "encoder_decoder": 4 * 12}
