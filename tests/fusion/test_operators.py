import pytest
import torch
from torch.testing import assert_close

from reelqa import ReelqaError, fusion
from reelqa.fusion import layers, tensor
from tests import goldens
from tests.accel.switch import either_path  # noqa: F401

SIZES = {
    "mcb": {"hidden_dim": 11},
    "mutan": {"rank": 5},
    "blocktucker": {"chunks": 3},
    "block": {"chunks": 3, "rank": 5},
    "concatmlp": {"second_dim": 9},
}
CASE_OPTIONS = {
    **{name: {"activation": name} for name in ("relu", "tanh", "none")},
    **{name: {"normalize": name} for name in ("chunk", "whole")},
    "leaky": {"activation": "leaky_relu"},
    "on": {"normalize": True},
    "off": {"normalize": False},
    "shared": {"shared": True},
}
PAPER_COUNTS = {
    "mcb": 1_200_750,
    "mlb": 2_163_950,
    "mfb": 3_127_150,
    "mfh": 6_253_550,
    "tucker": 4_098_165_550,
    "mutan": 79_011_950,
    "blocktucker": 12_405_550,
    "block": 6_051_950,
    "linearsum": 2_163_950,
    "concatmlp": 4_723_950,
}
each_operator = pytest.mark.parametrize("name", fusion.OPERATORS)


def create_small_operator(name, **options):
    torch.manual_seed(0)
    return fusion.create(name, 7, 5, 6, **fusion.paper_options(name, 40) | options)


@pytest.mark.usefixtures("either_path")
@pytest.mark.parametrize("is_sliced", [False, True])
@pytest.mark.parametrize(
    ("name", "case"), [(n, c) for n in fusion.OPERATORS for c in goldens.list_cases(f"fusion_{n}")]
)
def test_reproduces_the_original(name, case, is_sliced, monkeypatch):
    golden, copies = goldens.read(f"fusion_{name}", case), 1
    if is_sliced:
        for limit in ("_MAX_SLICE_ELEMENTS", "_CACHE_SLICE_ELEMENTS", "_MAX_SAVED_ELEMENTS"):
            monkeypatch.setattr(tensor, limit, 1)
        copies = 7
    options = {"hidden_dim": 12, **SIZES.get(name, {})}
    for word in case.split("_"):
        options |= CASE_OPTIONS[word]
    x = golden["x"].requires_grad_()
    y = golden["y_shared" if "shared" in case else "y"].requires_grad_()
    operator = goldens.fill_operator(fusion.create(name, 7, y.shape[1], 6, **options), golden)
    out = operator(x.repeat(copies, 1), y.repeat(copies, 1)).view(copies, 5, 6).mean(0)
    (out * golden["c"]).sum().backward()
    for actual, key in ((out, "out"), (x.grad, "grad_x"), (y.grad, "grad_y")):
        assert_close(actual, golden[key], atol=1e-9, rtol=0)


@each_operator
def test_parameter_counts(name):
    assert fusion.parameter_count(name, 300, 300, 750, hidden_dim=1600) == PAPER_COUNTS[name]


def test_mcb_sketches_the_outer_product_of_three_inputs():
    pool = fusion.CompactBilinear((3, 4, 5), 7)
    inputs = [torch.randn(width, dtype=torch.float64) for width in (3, 4, 5)]
    signed = [x * sketch.signs for x, sketch in zip(inputs, pool.sketches, strict=True)]
    a, b, c = (sketch.buckets for sketch in pool.sketches)
    buckets = (a[:, None, None] + b[:, None] + c).flatten() % 7
    expected = torch.zeros(7).double().index_add(0, buckets, torch.einsum("i,j,k", *signed).ravel())
    assert_close(pool(*inputs), expected)
    assert fusion.create("mcb", 3, 4, 2, extra_dims=[5])(*[x.float() for x in inputs]).shape == (2,)


@each_operator
@pytest.mark.parametrize("shapes", [((4, 6), (4, 1)), ((1,), (3, 2)), ((), (5,)), ((), ())])
def test_broadcasting_equals_expanding(name, shapes):
    operator, batch_shape = (
        create_small_operator(name).double().eval(),
        torch.broadcast_shapes(*shapes),
    )
    x, y = torch.randn(*shapes[0], 7).double(), torch.randn(*shapes[1], 5).double()
    rows = operator(
        x.expand(*batch_shape, 7).reshape(-1, 7), y.expand(*batch_shape, 5).reshape(-1, 5)
    )
    assert_close(operator(x, y), rows.view(*batch_shape, 6))


@each_operator
def test_broadcast_copies_get_separate_dropout_masks(name):
    only_inputs = {k: 0 for k in ("output_dropout",) if name not in ("mcb", "concatmlp")}
    out = create_small_operator(name, **only_inputs)(
        torch.randn(1, 7).expand(50, 7), torch.randn(1, 5)
    )
    assert len(out.unique(dim=0)) > 10


@each_operator
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.usefixtures("either_path")
def test_zeros_give_finite_gradients(name, dtype):
    operator = create_small_operator(name, **({} if name == "concatmlp" else {"normalize": True}))
    for key, parameter in operator.named_parameters():
        if "bias" in key:
            parameter.data.zero_()
    x, y = torch.zeros(3, 7, requires_grad=True), torch.zeros(3, 5, requires_grad=True)
    with torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
        operator(x, y).float().sum().backward()
    assert all(p.grad.isfinite().all() for p in (x, y, *operator.parameters()))


@each_operator
@pytest.mark.slow
def test_compiles_as_one_graph_and_runs_under_autocast(name):
    operator, x, y = create_small_operator(name).eval(), torch.randn(4, 3, 7), torch.randn(4, 1, 5)
    torch.compiler.reset()
    compiled = torch.compile(operator, backend="aot_eager", fullgraph=True)
    assert_close(compiled(x, y), operator(x, y))
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(operator(x, y).float(), compiled(x, y).float(), atol=0.1, rtol=0.1)
    compiled.train()(x, y).sum().backward()
    assert all(p.grad.isfinite().all() for p in operator.parameters())


def test_sketch_is_saved_and_stays_integer():
    first, second = (
        create_small_operator("mcb").eval(),
        fusion.create("mcb", 7, 5, 6, hidden_dim=40).half(),
    )
    second.load_state_dict(first.state_dict())
    assert second.pool.sketches[0].buckets.dtype == torch.int64
    assert_close(second.pool.sketches[1].buckets, first.pool.sketches[1].buckets)


@pytest.mark.usefixtures("either_path")
def test_dropout_keeps_the_mean_and_follows_the_seed():
    dropout, x = layers.Dropout(0.2, 0.2), torch.ones(400_001, requires_grad=True)
    torch.manual_seed(1)
    out = dropout(x)
    out.sum().backward()
    assert (out > 0).float().mean().item() == pytest.approx(0.64, abs=0.003)
    assert out.mean().item() == pytest.approx(1, abs=0.005)
    assert_close(x.grad, out)
    assert not torch.equal(dropout(x), out)
    torch.manual_seed(1)
    assert torch.equal(dropout(x), out)


@pytest.mark.parametrize(
    ("name", "options", "pattern"),
    [
        ("tucker", {"hidden_dim": 1600}, "parameters"),
        ("block", {"hidden_dim": 30}, "hidden_dim.*30"),
        ("mutan", {"shared": True}, "shared.*7 and 5"),
        ("mlb", {"rank": 3}, "no option rank"),
        ("mlb", {"input_dropout": 1.5}, "dropout.*1.5"),
        ("mfh", {"stages": 0}, "stages"),
        ("MCB", {}, "choose from mcb"),
    ],
)
def test_invalid_options_are_rejected(name, options, pattern):
    with pytest.raises(ReelqaError, match=pattern):
        fusion.create(name, 7, 5, 6, **options)


@pytest.mark.gpu
@each_operator
def test_gpu_agrees_with_cpu(name):
    operator, x, y = create_small_operator(name).eval(), torch.randn(4, 3, 7), torch.randn(4, 1, 5)
    expected = operator(x, y)
    assert_close(operator.cuda()(x.cuda(), y.cuda()).cpu(), expected, atol=1e-4, rtol=1e-3)
