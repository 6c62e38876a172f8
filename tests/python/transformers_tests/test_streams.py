"""The lengths that stand for a mask, on other streams and in graphs."""

import pytest
import torch

from regard.transformers._mask import create_mask


@pytest.fixture
def gpu(why_no_gpu):
    if why_no_gpu:
        pytest.skip(why_no_gpu)


def padded_mask(device):
    padding = torch.arange(8, device=device) >= torch.tensor([[0], [3]], device=device)
    return create_mask(2, 8, 8, attention_mask=padding, device=device)


def test_record_stream_reaches_the_lengths_and_builds_no_mask(monkeypatch):
    mask, recorded = padded_mask("cpu"), []
    with monkeypatch.context() as patch:
        patch.setattr(torch.Tensor, "record_stream", lambda array, _: recorded.append(array))
        torch.ops.aten.record_stream(mask, torch.Stream("cpu"))
    assert sorted(array.tolist() for array in recorded) == [[0, 3], [0, 3], [8, 5], [8, 5]]
    assert mask.contents.additive is None


def test_a_recorded_masks_lengths_outlive_the_work_on_another_stream(gpu):
    mask, side = padded_mask("cuda"), torch.cuda.Stream()
    lengths = mask.contents.lengths["seq_lens"]
    with torch.cuda.stream(side):
        copy = torch.empty_like(lengths)
        torch.cuda.synchronize()
        torch.cuda._sleep(200_000_000)
        copy.copy_(lengths)
    mask.record_stream(side)
    del mask, lengths
    others = [torch.zeros(2, dtype=torch.int32, device="cuda") for _ in range(500)]
    torch.cuda.synchronize()
    assert (copy.tolist(), len(others)) == ([8, 5], 500)


def test_a_replay_does_not_read_the_lengths_from_the_host_again(gpu):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        mask = create_mask(2, 1, 16, q_offset=4, device="cuda")
    others = [torch.zeros(2, dtype=torch.int32, pin_memory=True) for _ in range(100)]
    graph.replay()
    assert (mask.contents.lengths["seq_lens"].tolist(), len(others)) == ([5, 5], 100)
