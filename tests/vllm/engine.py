"""Runs a real vLLM engine, each time in a new process, since a plugin cannot be unloaded."""

import dataclasses
import functools
import multiprocessing
import os
import re
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import torch

ON_GPU = torch.cuda.is_available()

# Importing vLLM takes longer than most tests, so the processes fork from one that has done it.
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(
    [
        "vllm.entrypoints.llm",
        "vllm.v1.engine.core",
        *([] if ON_GPU else ["vllm.v1.worker.cpu_worker", "vllm.model_executor.models.llama"]),
    ]
)

DEFAULTS = {
    "dtype": "float32",
    "enforce_eager": True,
    "kv_cache_memory_bytes": 1 << 28,
    "max_num_seqs": 8,
    "worker_extension_cls": "engine.Probe",
}
if ON_GPU:
    DEFAULTS |= {"dtype": "bfloat16", "gpu_memory_utilization": 0.02}
# Words in the names of vLLM's own attention kernels.
STOCK_KERNELS = re.compile(
    "FlashAttn|flash_fwd|flash_mla|unified_attention|^_fwd_kernel|BatchPrefill"
)
GREEDY = {"temperature": 0, "max_tokens": 12, "ignore_eos": True, "logprobs": 5}


@dataclasses.dataclass
class Call:
    """One call of `regard.attention`, or one run of a plan."""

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
    kernels: Counter  # Of a GPU's, by name.
    metrics: dict  # Of speculation, where statistics are kept.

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


class WatchedPlan:
    def __init__(self, plan, note):
        self.plan, self.note = plan, note

    def __call__(self, *arrays, **options):
        self.note(*arrays)
        return self.plan(*arrays, **options)

    def prepare(self):
        self.plan.prepare()

    def follow(self, leader):
        self.plan.follow(leader.plan)


class Probe:
    """vLLM mixes this into its worker, where it watches both Regard and the stock kernels.

    A CUDA graph's calls cannot be seen from Python, so on a GPU it profiles too.
    """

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

        plan = regard.plan
        regard.plan = lambda *arrays, **options: WatchedPlan(
            plan(*arrays, **options), functools.partial(note_regard, **options)
        )
        watch(regard, "attention", note_regard)
        watch(vit_attn_wrappers, "apply_sdpa", note_stock)
        if not ON_GPU:
            watch(_custom_ops, "cpu_attention_with_kv_cache", note_stock)
        else:
            self.seen_profile = torch.profiler.profile(
                activities=[torch.profiler.ProfilerActivity.CUDA]
            )
            self.seen_profile.start()

    def gpu_megabytes(self):
        return torch.cuda.memory_allocated() / 1e6 if ON_GPU else 0

    def attention_seen(self):
        kernels = {}
        if ON_GPU:
            torch.cuda.synchronize()
            self.seen_profile.stop()
            kernels = {event.key: event.count for event in self.seen_profile.key_averages()}
        stock = sum(count for name, count in kernels.items() if STOCK_KERNELS.search(name))
        return self.seen_calls, self.seen_stock_calls + stock, kernels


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
        calls, stock_calls, kernels = llm.collective_rpc("attention_seen")[-1]
        kept = [] if arguments.get("disable_log_stats", True) else llm.get_metrics()
        metrics = {
            each.name.removeprefix("vllm:spec_decode_"): getattr(each, "value", None)
            for each in kept
        }
    finally:
        llm.llm_engine.engine_core.shutdown()
    calls = [Call(kind, set(options), *rest) for kind, options, *rest in calls]
    return Run(outputs, calls, stock_calls, Counter(kernels), metrics)


def graphs(mode, **more):
    """Arguments for CUDA graphs of a model that is not compiled."""
    if not ON_GPU:  # vLLM's rotary kernel for the CPU misreads a latent layer's strides.
        return {"compilation_config": {"custom_ops": ["none"]}}
    config = {"mode": "NONE", "cudagraph_mode": mode, "cudagraph_capture_sizes": [2, 8, 32]}
    return {"enforce_eager": False, "compilation_config": config | more}


def start(model, *rounds, regard=True, sampling=(), environment=(), **arguments):
    """Give each round of prompts to the engine in turn, and decode greedily."""
    environment = {
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        **({"REGARD_VLLM": "1"} if regard else {}),
        **dict(environment),
    }
    arguments = {**DEFAULTS, "model": str(model), **arguments}
    sampling = {**GREEDY, **dict(sampling)}
    with ProcessPoolExecutor(1, PROCESSES) as process:
        return process.submit(_serve, environment, arguments, rounds, sampling).result()


def run(model, *rounds, regard=True, **arguments):
    """As `start`, and checks that all the attention was done by the one that was asked for."""
    result = start(model, *rounds, regard=regard, **arguments)
    ours = any("regard" in name for name in result.kernels) if ON_GPU else bool(result.calls)
    assert (ours, bool(result.stock_calls)) == (regard, not regard), list(result.kernels)
    return result


def run_both(model, *rounds, **arguments):
    """Return the runs with Regard and with the stock backend."""
    with ThreadPoolExecutor(2 if ON_GPU else 1) as threads:
        return tuple(
            threads.map(lambda ours: run(model, *rounds, regard=ours, **arguments), (True, False))
        )


def assert_same_text(ours, stock, tolerance=1e-3):
    assert ours.tokens == stock.tokens
    np.testing.assert_allclose(ours.logprobs, stock.logprobs, rtol=0, atol=tolerance)


def assert_same_embeddings(ours, stock):
    found, expected = ([o.outputs.embedding for o in each.outputs] for each in (ours, stock))
    np.testing.assert_allclose(found, expected, rtol=0, atol=2e-5)
