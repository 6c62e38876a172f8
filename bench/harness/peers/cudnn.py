"""cuDNN through nvidia-cudnn-frontend, with a plan for exactly the batch and offsets made ahead."""

import functools

import cudnn
import torch

from harness.call import Call, Refused, accept_only
from harness.case import Case


@functools.cache
def handle() -> int:
    return cudnn.create_handle()


def direct_graph(case: Case, arrays: list[torch.Tensor]) -> tuple[cudnn.pygraph, list]:
    """The graph, and its tensors: q, k, v and out, their offsets, then the two lengths."""
    types = cudnn.data_type
    graph = cudnn.pygraph(
        io_data_type=types.BFLOAT16,
        intermediate_data_type=types.FLOAT,
        compute_data_type=types.FLOAT,
        handle=handle(),
    )

    def column(size: int, data_type: cudnn.data_type) -> object:
        return graph.tensor(dim=[size, 1, 1, 1], stride=[1, 1, 1, 1], data_type=data_type)

    def layout(index: int) -> tuple[list[int], list[int]]:
        tokens = case.max_k if index in (1, 2) else case.max_q
        (_, heads, size), (token, head, _) = arrays[index].shape, arrays[index].stride()
        return [case.batch, heads, tokens, size], [tokens * token, head, token, 1]

    offsets = [column(case.batch + 1, types.INT64) for _ in range(4)]
    lengths = [column(case.batch, types.INT32) for _ in range(2)]
    q, k, v = (graph.tensor(*layout(i)).set_ragged_offset(offsets[i]) for i in range(3))
    out, _ = graph.sdpa(
        q,
        k,
        v,
        attn_scale=case.scale,
        generate_stats=False,
        use_causal_mask_bottom_right=case.causal,
        use_padding_mask=True,
        seq_len_q=lengths[0],
        seq_len_kv=lengths[1],
    )
    shape, stride = layout(3)
    out.set_output(True).set_dim(shape).set_stride(stride).set_ragged_offset(offsets[3])
    graph.build([cudnn.heur_mode.A])
    return graph, [q, k, v, out, *offsets, *lengths]


def direct_call(case: Case) -> Call:
    accept_only(case)
    if case.row.block_size or max(case.row.window) >= 0 or case.dtype != torch.bfloat16:
        raise Refused("it is built for unpaged bfloat16 rows with no window")
    arrays = [case.q, case.k, case.v, case.q.new_empty(*case.q.shape[:2], case.value_size)]
    graph, tensors = direct_graph(case, arrays)
    starts = [case.cu_seqlens_q, case.cu_seqlens_k, case.cu_seqlens_k, case.cu_seqlens_q]
    offsets = [start.long() * array.stride(0) for start, array in zip(starts, arrays, strict=True)]
    lengths = [case.int32(case.q_lens), case.seq_lens]
    arguments = dict(zip(tensors, arrays + offsets + lengths, strict=True))
    workspace = case.q.new_empty(graph.get_workspace_size(), dtype=torch.uint8)

    def run() -> torch.Tensor:
        cudnn.set_stream(handle(), torch.cuda.current_stream().cuda_stream)
        graph.execute(arguments, workspace, handle=handle())
        return arrays[3]

    return Call(run)
