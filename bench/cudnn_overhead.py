#!/usr/bin/env python3
"""Times the cudnn backend beside cuDNN called directly on the same ragged input, in bfloat16.

The direct call, through the nvidia-cudnn-frontend package, has a plan built for exactly this batch
and its element offsets made beforehand. Both are checked and timed as in gpu.py, four times each
and in turns.
"""

import argparse
import functools
import math
import statistics
import sys

import cudnn
import torch
from gpu import INPUT_BYTES, WORKLOADS, time_one
from gpu_inputs import Inputs, Workload, load_workloads
from gpu_kernels import Kernel

import regard


@functools.cache
def handle() -> int:
    return cudnn.create_handle()


@functools.cache
def direct_graph(workload: Workload, strides: tuple, slots: int, longest: tuple) -> tuple:
    """The graph, and its tensors: q, k, v and out, their offsets, then the two lengths."""
    types = cudnn.data_type
    graph = cudnn.pygraph(
        io_data_type=types.BFLOAT16,
        intermediate_data_type=types.FLOAT,
        compute_data_type=types.FLOAT,
        handle=handle(),
    )

    def column(size, data_type):
        return graph.tensor(dim=[size, 1, 1, 1], stride=[1, 1, 1, 1], data_type=data_type)

    def layout(index):
        of_keys = index in (1, 2)
        heads, tokens = workload.kv_heads if of_keys else workload.heads, longest[of_keys]
        token, head, _ = strides[index]
        return [slots, heads, tokens, workload.head_size], [tokens * token, head, token, 1]

    offsets = [column(slots + 1, types.INT64) for _ in range(4)]
    lengths = [column(slots, types.INT32) for _ in range(2)]
    q, k, v = (graph.tensor(*layout(i)).set_ragged_offset(offsets[i]) for i in range(3))
    out, _ = graph.sdpa(
        q,
        k,
        v,
        attn_scale=workload.scale,
        generate_stats=False,
        use_causal_mask_bottom_right=workload.causal,
        use_padding_mask=True,
        seq_len_q=lengths[0],
        seq_len_kv=lengths[1],
    )
    shape, stride = layout(3)
    out.set_output(True).set_dim(shape).set_stride(stride).set_ragged_offset(offsets[3])
    graph.build([cudnn.heur_mode.A])
    return graph, [q, k, v, out, *offsets, *lengths]


def direct_kernel(inputs: Inputs) -> Kernel:
    workload = inputs.workload
    arrays = [inputs.q, inputs.k, inputs.v, inputs.q.new_empty(inputs.q.shape)]
    strides = tuple(array.stride() for array in arrays)
    longest = max(workload.q_lens), max(workload.k_lens)
    graph, tensors = direct_graph(workload, strides, len(workload.q_lens), longest)
    starts = [inputs.cu_seqlens_q, inputs.cu_seqlens_k, inputs.cu_seqlens_k, inputs.cu_seqlens_q]
    offsets = [start.long() * array.stride(0) for start, array in zip(starts, arrays, strict=True)]
    lengths = [inputs.integers(workload.q_lens), inputs.integers(workload.k_lens)]
    arguments = dict(zip(tensors, arrays + offsets + lengths, strict=True))
    workspace = inputs.q.new_empty(graph.get_workspace_size(), dtype=torch.uint8)

    def run() -> torch.Tensor:
        cudnn.set_stream(handle(), torch.cuda.current_stream().cuda_stream)
        graph.execute(arguments, workspace, handle=handle())
        return arrays[3]

    return Kernel(run)


def backend_kernel(inputs: Inputs) -> Kernel:
    arrays = inputs.q, inputs.k, inputs.v
    plan = regard.plan(
        *arrays,
        out=inputs.q.new_empty(inputs.q.shape),
        backend="cudnn",
        attn_type=inputs.workload.attn_type,
        cu_seqlens_q=inputs.cu_seqlens_q,
        cu_seqlens_k=inputs.cu_seqlens_k,
    )
    return Kernel(lambda: plan(*arrays))


def is_plain(workload: Workload) -> bool:
    same_sizes = workload.value_size == workload.head_size
    return workload.block_size is None and workload.window == (-1, -1) and same_sizes


# A long run heats the card and lowers its clock, so neither may always come second.
ORDER = (direct_kernel, backend_kernel, backend_kernel, direct_kernel) * 2


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", default=["vision", "encoder"], metavar="NAME")
    workloads = filter(is_plain, load_workloads(WORKLOADS, parser.parse_args().only))
    print(f"{torch.cuda.get_device_name()}, cuDNN {cudnn.backend_version_string()}\n")
    print("| Workload | Sequences | Direct, µs | Regard, µs | Ratio |")
    print("| --- | --: | --: | --: | --: |")
    for workload in workloads:
        torch.manual_seed(0)
        input_sets = [Inputs(workload) for _ in range(math.ceil(INPUT_BYTES / workload.bytes))]
        timings = [time_one(kernel, input_sets) for kernel in ORDER]
        if failures := [timing.detail for timing in timings if timing.microseconds is None]:
            print(f"{workload.name}: {failures[0]}", file=sys.stderr)
            return 1
        direct, ours = (
            statistics.mean(
                t.microseconds for k, t in zip(ORDER, timings, strict=True) if k is kernel
            )
            for kernel in (direct_kernel, backend_kernel)
        )
        figures = f"{direct:.1f} | {ours:.1f} | {ours / direct:.3f}"
        print(f"| {workload.name} | {len(workload.q_lens)} | {figures} |", flush=True)
    return 0


if __name__ == "__main__":
    sys.exit(main())
