"""Runs a real vLLM engine, each time in a new process, since a plugin cannot be unloaded."""

import dataclasses
import multiprocessing
import os
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

import numpy as np

# Importing vLLM takes longer than most tests, so the processes fork from one that has done it.
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(
    [
        "vllm.entrypoints.llm",
        "vllm.v1.engine.core",
        "vllm.v1.worker.cpu_worker",
        "vllm.model_executor.models.llama",
    ]
)

DEFAULTS = {
    "dtype": "float32",
    "enforce_eager": True,
    "kv_cache_memory_bytes": 1 << 28,
    "max_num_seqs": 8,
    "worker_extension_cls": "engine.Probe",
}
GREEDY = {"temperature": 0, "max_tokens": 12, "ignore_eos": True, "logprobs": 5}


@dataclasses.dataclass
class Call:
    """One call of `regard.attention`."""

    kind: str
    options: set
    key_dtype: str
    query_lengths: list
    key_lengths: list | None


@dataclasses.dataclass
class Run:
    outputs: list
    calls: list
    stock_calls: int

    @property
    def kinds(self):
        return Counter(call.kind for call in self.calls)

    @property
    def tokens(self):
        return [list(output.outputs[0].token_ids) for output in self.outputs]

    @property
    def logprobs(self):
        """The five best at each step, for all requests in a row.

        The best alone would tell little: with tied random embeddings it is near 0 in any case.
        """
        steps = [step for output in self.outputs for step in output.outputs[0].logprobs]
        return np.array([sorted(token.logprob for token in step.values())[::-1] for step in steps])

    @property
    def prompt_logprobs(self):
        """Those of each prompt token but the first, for all requests in a row."""
        return np.array(
            [
                step[token].logprob
                for output in self.outputs
                for token, step in zip(output.prompt_token_ids, output.prompt_logprobs, strict=True)
                if step is not None
            ]
        )


class Probe:
    """vLLM mixes this into its worker, where it watches both Regard and the stock kernels."""

    def watch_attention(self):
        from vllm import _custom_ops
        from vllm.v1.attention.ops import vit_attn_wrappers

        import regard

        self.seen_calls, self.seen_stock_calls = [], 0

        def watch(module, name, note):
            function = getattr(module, name)

            def watched(*args, **options):
                note(*args, **options)
                return function(*args, **options)

            setattr(module, name, watched)

        def note_regard(q, k, v, **options):
            given = {name for name, value in options.items() if value is not None}
            self.seen_calls.append(
                [
                    "vision" if options.get("vision") else options["attn_type"],
                    sorted(given),
                    str(k.dtype),
                    options["cu_seqlens_q"].diff().tolist()
                    if "cu_seqlens_q" in given
                    else [q.shape[1]] * len(q),
                    options["seq_lens"].tolist() if "seq_lens" in given else None,
                ]
            )

        def note_stock(*args, **options):
            self.seen_stock_calls += 1

        watch(regard, "attention", note_regard)
        watch(_custom_ops, "cpu_attention_with_kv_cache", note_stock)
        watch(vit_attn_wrappers, "apply_sdpa", note_stock)

    def attention_seen(self):
        return self.seen_calls, self.seen_stock_calls


def _serve(environment, arguments, rounds, sampling):
    os.environ.update(environment)
    from vllm import LLM, SamplingParams
    from vllm.model_executor.models import registry

    # vLLM would import itself again to inspect each model class, only to keep CUDA unstarted.
    registry._run_in_subprocess = lambda inspect: inspect()
    llm = LLM(**arguments)
    try:
        llm.collective_rpc("watch_attention")
        outputs = []
        for prompts in rounds:
            if arguments.get("runner") == "pooling":
                outputs += llm.embed(prompts, use_tqdm=False)
            else:
                outputs += llm.generate(prompts, SamplingParams(**sampling), use_tqdm=False)
        [(calls, stock_calls)] = llm.collective_rpc("attention_seen")
    finally:
        llm.llm_engine.engine_core.shutdown()
    calls = [Call(kind, set(options), *rest) for kind, options, *rest in calls]
    return Run(outputs, calls, stock_calls)


def run(model, *rounds, regard=True, sampling=(), environment=(), **arguments):
    """Give each round of prompts to the engine in turn, and decode greedily."""
    environment = {
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        **({"REGARD_VLLM": "1"} if regard else {}),
        **dict(environment),
    }
    arguments = {**DEFAULTS, "model": str(model), **arguments}
    sampling = {**GREEDY, **dict(sampling)}
    with ProcessPoolExecutor(1, PROCESSES) as process:
        result = process.submit(_serve, environment, arguments, rounds, sampling).result()
    # All the attention was done by the one that was asked for.
    assert (bool(result.calls), bool(result.stock_calls)) == (regard, not regard)
    return result


def run_both(model, *rounds, **arguments):
    """Return the runs with Regard and with the stock backend."""
    return run(model, *rounds, **arguments), run(model, *rounds, regard=False, **arguments)


def assert_same_text(ours, stock, tolerance=1e-3):
    assert ours.tokens == stock.tokens
    np.testing.assert_allclose(ours.logprobs, stock.logprobs, rtol=0, atol=tolerance)


def assert_same_embeddings(ours, stock):
    found, expected = ([o.outputs.embedding for o in each.outputs] for each in (ours, stock))
    np.testing.assert_allclose(found, expected, rtol=0, atol=2e-5)
