"""Models under torch.compile. The slow tests add models, and run Inductor."""

import pytest
import torch
import transformers
from torch._dynamo.testing import CompileCounterWithBackend

import regard
import regard.transformers

from . import qwen
from .models import BOTH, HOLES, LEFT, MODELS, RIGHT, UNPADDED, t5
from .support import assert_close, batch, compare_forward, compare_generation, masked, pair
from .test_interface import LAYER, attention, create_mask


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def compile_whole(module, backend="eager", **settings):
    """Returns what counts the module's graphs."""
    counter = CompileCounterWithBackend(backend)
    module.compile(backend=counter, **{"fullgraph": True} | settings)
    return counter


def operators(counter):
    targets = [str(node.target) for graph in counter.graphs for node in graph.graph.nodes]
    return {target for target in targets if target.startswith("regard.")}


@pytest.mark.parametrize(
    ("name", "backend"),
    [
        ("mistral", "eager"),
        *(slow(name, "aot_eager") for name in MODELS),
        slow("bert", "inductor"),
        slow("gemma2", "inductor"),
    ],
)
def test_one_graph_serves_every_padding(name, backend):
    eager, ours = pair(MODELS[name]())
    counter = compile_whole(ours, backend)
    for rows in (LEFT, RIGHT, BOTH, (*UNPADDED, UNPADDED[0])):
        assert not masked(compare_forward(eager, ours, batch(*rows)))
    assert masked(compare_forward(eager, ours, batch(*HOLES, LEFT[1]))) == 2
    assert counter.frame_count == 1


@pytest.mark.parametrize("name", ["llama", slow("gemma2"), slow("modernbert")])
def test_one_graph_serves_every_packing(name):
    eager, ours = pair(MODELS[name]())
    counter = compile_whole(ours)
    inputs = {"input_ids": batch("x" * 9)["input_ids"], "use_cache": False}
    for lengths in ([9], [3, 6], [1, 1, 7]):
        positions = torch.cat([torch.arange(length) for length in lengths])[None]
        assert not masked(compare_forward(eager, ours, inputs | {"position_ids": positions}, ...))
    assert counter.frame_count == 1


@pytest.mark.slow
@pytest.mark.parametrize("name", ["bert", "mistral"])
@torch.no_grad()
def test_new_shapes_do_not_recompile(name):
    eager, ours = pair(MODELS[name]())
    counter = compile_whole(ours, "aot_eager", dynamic=True)
    compilations = set()
    for count, tokens in [(3, 9), (5, 13), (6, 21)]:
        inputs = batch(*(("x" * (tokens - row)).rjust(tokens, ".") for row in range(count)))
        real = inputs["attention_mask"].bool()
        assert_close(ours(**inputs)[0][real], eager(**inputs)[0][real])
        compilations.add(counter.frame_count)
    assert len(compilations) == 1


@pytest.mark.slow
@pytest.mark.parametrize("rows", [UNPADDED, LEFT], ids=["no", "left"])
def test_position_bias(rows):
    eager, ours = pair(t5())
    compile_whole(ours)
    target = {"decoder_input_ids": torch.ones(len(rows), 4).long(), "use_cache": False}
    compare_forward(eager, ours, batch(*rows) | target, ...)


def compile_steps(model, backend):
    """generate compiles a static cache's steps by itself on a GPU; this asks for that anywhere."""
    counter = CompileCounterWithBackend(backend)
    compiling = transformers.CompileConfig(  # It is copied, so it may not hold the counter itself.
        fullgraph=True, backend=lambda graph, inputs: counter(graph, inputs), mode=None
    )
    compiling._compile_all_devices = True
    return counter, {"cache_implementation": "static", "compile_config": compiling}


@pytest.mark.parametrize(
    ("name", "rows", "backend"),
    [
        ("llama", LEFT, "eager"),
        slow("llama", UNPADDED, "aot_eager"),
        slow("llama", HOLES, "aot_eager"),
        slow("llama", LEFT, "inductor"),
    ],
)
def test_generation_compiles_one_step_that_a_cuda_graph_could_capture(name, rows, backend):
    eager, ours = pair(MODELS[name]())
    counter, compiled = compile_steps(ours, backend)
    settings = {"max_new_tokens": 6, "return_dict_in_generate": True, "output_logits": True}
    actual = ours.generate(**batch(*rows), **settings, **compiled)
    expected = eager.generate(**batch(*rows), **settings)
    assert_close(torch.stack(actual.logits), torch.stack(expected.logits))
    assert counter.frame_count == 1
    assert operators(counter) == {"regard.attention"}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_a_record_sees_compiled_steps(name):
    eager, ours = pair(MODELS[name]())
    ours.generation_config.compile_config = compile_steps(ours, "eager")[1]["compile_config"]
    calls = compare_generation(eager, ours, batch(*LEFT), cache_implementation="static")
    assert len(calls) == 2 * 6
    assert not masked(calls)


@pytest.mark.slow
@pytest.mark.parametrize("padded", [False, True])
@torch.no_grad()
def test_a_static_cache_in_a_loop_of_ones_own(padded):
    eager, ours = pair(MODELS["llama"]())
    inputs = batch(*LEFT[:2] if padded else UNPADDED)
    ids, mask = inputs["input_ids"], inputs["attention_mask"]
    keywords = {"past_key_values": transformers.StaticCache(config=ours.config, max_cache_len=9)}
    keywords |= {"attention_mask": mask} if padded else {}
    ours(ids[:, :5], **keywords)
    counter = compile_whole(ours, "aot_eager")
    steps = [ours(step.clone(), **keywords).logits for step in ids[:, 5:].split(1, 1)]
    assert_close(torch.cat(steps, 1), eager(**inputs).logits[:, 5:])
    assert counter.frame_count == 1


@pytest.mark.parametrize(
    ("family", "backend"),
    [("qwen3-vl", "eager"), slow("qwen2.5-vl", "aot_eager"), slow("qwen3-vl", "inductor")],
)
@torch._dynamo.config.patch(recompile_limit=2)  # Fewer than the blocks, which must share graphs.
@torch.no_grad()
def test_a_vision_block_does_not_recompile_for_new_images(family, backend):
    eager, ours = pair(qwen.tower(family))
    counter = CompileCounterWithBackend(backend)
    for block in ours.blocks:
        block.compile(backend=counter, fullgraph=True, dynamic=True)
    compilations = set()
    for grids in (qwen.GRIDS, [(1, 6, 10)], [(1, 12, 4), (3, 4, 4)], [(1, 20, 22), (1, 2, 6)]):
        inputs = qwen.tower_inputs(eager, grids)
        assert_close(ours(**inputs)[0], eager(**inputs)[0])
        compilations.add(counter.frame_count)
    assert len(compilations) == 1
    assert operators(counter) == {"regard.rotary", "regard.attention"}


def overwrite(mask):
    mask[..., 1] = -torch.inf
    return mask


def interrupt(mask):
    torch._dynamo.graph_break()
    return mask


USES = {
    "written to": overwrite,
    "sliced": lambda mask: mask[:, :, :, :3],
    "transposed": lambda mask: mask.mT.mT,
    "negated": lambda mask: ~mask.logical_not(),
    "kept over a graph break": interrupt,
    "written to after one": lambda mask: overwrite(interrupt(mask)),
}


@pytest.mark.parametrize("use", USES)
def test_a_model_may_use_a_traced_mask(use):
    def model(v, padding):
        mask = USES[use](create_mask(1, 3, 3, attention_mask=padding))
        return attention(LAYER, v, v, v, mask)[0]

    inputs = torch.randn(1, 1, 3, 8), torch.tensor([[True, True, False]])
    with regard.transformers.record() as calls:
        try:
            actual = torch.compile(model, backend="aot_eager")(*inputs)
        except torch._dynamo.exc.BackendCompilerFailed:  # Later compilers hide such a write.
            assert use.startswith("written") and torch.__version__ >= "2.12"
            return
        assert_close(actual, model(*inputs))
    assert calls[0].config == calls[1].config


def test_a_compiled_forward_needs_no_no_grad_and_backward_is_refused():
    @torch.compile(backend="aot_eager", fullgraph=True)
    def model(v, padding):
        return attention(LAYER, v, v, v, create_mask(1, 3, 3, attention_mask=padding))[0]

    out = model(torch.randn(1, 1, 3, 8, requires_grad=True), torch.tensor([[False, True, True]]))
    with pytest.raises(RuntimeError, match="no backward"):
        out.sum().backward()


@pytest.mark.slow
@pytest.mark.parametrize("strict", [False, True])
@torch.no_grad()
def test_an_exported_model_takes_other_padding(strict):
    eager, ours = pair(MODELS["bert"]())
    exported = torch.export.export(ours, (), batch(*LEFT), strict=strict).module()
    for rows in (RIGHT, (*HOLES, LEFT[1])):
        compare_forward(eager, exported, batch(*rows))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this PyTorch has no torch.jit.trace")
def test_a_jit_trace_is_refused():
    with pytest.raises(RuntimeError, match=r"torch\.jit\.trace would record neither"):
        torch.jit.trace(lambda v: attention(LAYER, v, v, v)[0], torch.randn(1, 1, 3, 8))
