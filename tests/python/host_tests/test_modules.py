"""Any module that calls `scaled_dot_product_attention`."""

import copy
import functools
import pickle
import subprocess
import sys
import threading

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.functional import scaled_dot_product_attention as renamed

import regard
from regard._hosts import sdpa

from .support import assert_close, compare, notices


class Attention(nn.Module):
    def __init__(self, size=16, dropout=0.0):
        super().__init__()
        self.qkv, self.dropout = nn.Linear(8, 6 * size), dropout

    def attend(self, q, k, v):
        dropout = self.dropout if self.training else 0.0
        return functional.scaled_dot_product_attention(q, k, v, dropout_p=dropout, is_causal=True)

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        return x + self.attend(q, k, v).sum(1)[..., :8]


def helper(q, k, v):
    return renamed(query=q, key=k, value=v)


class ThroughAHelper(Attention):
    @torch.no_grad()
    def forward(self, x):
        return helper(x[:, None], x[:, None], x[:, None])[:, 0]


class ThroughAnAttribute(nn.Module):
    def __init__(self):
        super().__init__()
        self.function = functools.partial(renamed, scale=0.3)

    def forward(self, x):
        return self.function(x, x, x)


def stack(layer=Attention, **settings):
    torch.manual_seed(0)
    return nn.Sequential(layer(**settings), nn.GELU(), layer(**settings)).eval()


X = torch.randn(3, 11, 8, generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def no_notice_given_yet():
    sdpa._log_once.cache_clear()


@pytest.mark.parametrize("layer", [Attention, ThroughAHelper, ThroughAnAttribute])
def test_each_call_goes_to_regard(layer, device):
    model = stack(layer).to(device)
    assert len(compare(model, lambda: model(X.to(device)))) == 2
    assert all("forward" not in vars(module) for module in model.modules())


def test_pytorchs_own_layers():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    model = nn.TransformerEncoder(layer, 2).eval()
    padding = torch.arange(11) >= torch.tensor([11, 4, 7])[:, None]
    assert len(compare(model, lambda: model(X, src_key_padding_mask=padding)[~padding])) == 2


def test_nothing_else_changes_even_while_it_runs():
    other, seen = stack(), []

    def elsewhere():
        with regard.record() as calls:
            other(X)
        seen.extend([len(calls), functional.scaled_dot_product_attention is renamed])

    def interrupt(*_):
        thread = threading.Thread(target=elsewhere)
        thread.start()
        thread.join()

    model = regard.enable(stack())
    model[0].qkv.register_forward_hook(interrupt)
    model(X)
    with pytest.raises(RuntimeError):
        regard.enable(stack())(X[..., :3])
    elsewhere()
    assert seen == [0, True, 0, True]


def test_importing_regard_imports_no_host():
    program = "import regard, sys; assert not {'torch', 'transformers'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", program], check=True)


def test_a_backend_is_forced_until_the_model_is_enabled_again():
    model = stack()
    for backend, name in (("reference", "reference"), (None, "cpu")):
        with regard.record() as calls:
            regard.enable(model, backend)(X)
        assert [call.backend for call in calls] == [name] * 2


@pytest.mark.parametrize(
    "clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))], ids=["deepcopy", "pickle"]
)
def test_a_copy_is_enabled_apart(clone):
    model, expected = regard.enable(stack()), stack()(X)
    copied = clone(model)
    nn.init.zeros_(regard.disable(model)[0].qkv.weight)
    with regard.record() as calls:
        assert_close(copied(X), expected)
    assert len(calls) == 2
    assert copied.state_dict().keys() == stack().state_dict().keys()


def test_another_librarys_wrapper_is_kept_and_does_not_keep_regard():
    model = regard.enable(stack())
    model[0].forward = wrapper = functools.partial(model[0].forward)
    with regard.record() as calls:
        regard.disable(model)(X)
    assert not calls
    assert model[0].forward is wrapper


def test_dropout_goes_to_pytorch_with_one_notice(caplog):
    model = stack(dropout=0.5).train()
    expected = (torch.manual_seed(1), model(X))[1]
    regard.enable(model)
    with regard.record() as calls:
        for _ in range(2):
            assert_close((torch.manual_seed(1), model(X))[1], expected, 0)
    assert not calls
    assert notices(caplog) == [
        "Attention runs some of its attention on PyTorch: it has dropout; call model.eval()"
    ]


def test_a_head_that_is_too_wide_goes_to_pytorch(caplog):
    model = stack(size=2048)
    assert not compare(model, lambda: model(X))
    assert len(notices(caplog)) == 1


@pytest.mark.parametrize("by", ["argument", "environment"])
def test_a_forced_backend_never_falls_back(by, monkeypatch):
    if by == "environment":
        monkeypatch.setenv("REGARD_BACKEND", "cpu")
    backend = "cpu" if by == "argument" else None
    with pytest.raises(ValueError, match="dropout_p"):
        regard.enable(stack(dropout=0.5).train(), backend)(X)
    with pytest.raises(regard.Unsupported, match="float64"):
        regard.enable(stack().double(), backend)(X.double())


def test_a_wrong_call_raises_pytorchs_error_and_no_notice(caplog):
    model = regard.enable(ThroughAnAttribute())
    with pytest.raises(RuntimeError):
        model(X.long())
    assert not notices(caplog)


@pytest.mark.parametrize("dropout", [0.0, 1.0])
@torch.no_grad()
def test_it_compiles_whole(dropout, caplog):
    torch.compiler.reset()
    model = stack(dropout=dropout).train()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    expected = compiled(X)
    regard.enable(model)
    with regard.record() as calls:
        assert_close(compiled(X), expected)
    assert (len(calls), len(notices(caplog))) == ((0, 1) if dropout else (2, 0))


def test_what_cannot_be_served_is_refused_and_left_as_it_was():
    with pytest.raises(TypeError, match="model is a str"):
        regard.enable("bert-base-uncased")
    with pytest.raises(ValueError, match="Linear cannot use Regard"):
        regard.enable(nn.Linear(2, 2))
    model = regard.enable(stack(), "reference")
    with pytest.raises(ValueError, match=r"^backend is 'fastest'"):
        regard.enable(model, "fastest")
    with pytest.raises(ValueError, match="no vision layers"):
        regard.enable(model, vision_backend="cpu")
    with regard.record() as calls:
        model(X)
    assert [call.backend for call in calls] == ["reference"] * 2


def test_a_layer_that_is_not_reached_is_named():
    class OwnAttention(nn.Identity):
        pass

    with pytest.warns(UserWarning, match="without Regard: OwnAttention") as caught:
        regard.enable(nn.Sequential(Attention(), OwnAttention()))
    assert caught[0].filename == __file__


def test_a_record_sees_direct_calls_too():
    q = X[:, :, None]
    with regard.record() as calls:
        out, lse = regard.attention(q, q, q, backend="reference", return_lse=True)
    assert [call.backend for call in calls] == ["reference"]
    assert_close((out, lse), regard.attention(q, q, q, return_lse=True))
