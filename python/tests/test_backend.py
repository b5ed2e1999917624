"""What `torch.compile(backend="gannet")` keeps of eager PyTorch's behaviour."""

import copy

import pytest
import torch
import torch.nn.functional as F
from memory import sharing
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import gannet


@pytest.fixture(autouse=True)
def fresh_start():
    torch.compiler.reset()
    torch.manual_seed(0)


def compiled(function, **options):
    return torch.compile(function, backend="gannet", fullgraph=True, **options)


def outcome(function, inputs):
    """The results, their gradients, the inputs afterwards and the generator's next number."""
    inputs = [each.detach().clone().requires_grad_(each.requires_grad) if isinstance(each, torch.Tensor) else each for each in inputs]
    torch.manual_seed(1)
    results = function(*inputs)
    results = list(results) if isinstance(results, tuple | list) else [results]
    tracked = [result for result in results if result.requires_grad]
    leaves = [each for each in inputs if getattr(each, "requires_grad", False)]
    leaves += list(function.parameters()) if isinstance(function, nn.Module) else []
    weights = [torch.linspace(-1, 2, result.numel()).view(result.shape).to(result.dtype) for result in tracked]
    gradients = torch.autograd.grad(tracked, leaves, weights, allow_unused=True, materialize_grads=True) if tracked else []
    return results, gradients, inputs, torch.rand(())


def assert_like_eager(function, *inputs, tolerance=1e-4, ours=None):
    found, expected = outcome(ours or compiled(function), inputs), outcome(function, inputs)
    assert_close(found, expected, rtol=tolerance, atol=tolerance, equal_nan=True)
    assert [result.stride() for result in found[0]] == [result.stride() for result in expected[0]]


def tracked(*shape):
    return torch.randn(shape, requires_grad=True)


def kernels(explanation):
    return {line.split()[4] for profile in explanation.profiles for line in profile.splitlines()[1:-1]}


def test_attention_norms_and_convolutions_stay_whole():
    def function(x, weight, gain):
        y = F.max_pool2d(F.group_norm(F.batch_norm(F.conv2d(x, weight), None, None, training=True), 2), 2)
        y = F.rms_norm(F.layer_norm(y, (4,)).contiguous(), (4,), gain)
        return F.scaled_dot_product_attention(y, y, y, is_causal=True)

    inputs = tracked(2, 3, 10, 10), tracked(4, 3, 3, 3), tracked(4)
    explanation = gannet.explain(function, *inputs)
    assert not explanation.fallbacks and len(explanation.profiles) == 2
    whole = {"conv2d", "layer_norm", "rms_norm", "norm_backward", "attention", "attention_backward", "max_pool2d"}
    assert whole | {"batch_norm", "batch_norm_backward", "group_norm", "group_norm_backward"} <= kernels(explanation)
    assert_like_eager(function, *inputs, tolerance=1e-3)


@pytest.mark.parametrize("norm", [lambda x: F.group_norm(x, 1), lambda x: F.batch_norm(x, None, None, training=True)])
def test_a_variance_that_overflows_gives_the_right_gradient(norm):
    x, weights = torch.randn(2, 2, 3, requires_grad=True), torch.randn(2, 2, 3)
    found, expected = compiled(norm)(x * 1e25), norm(x.double() * 1e25).float()
    assert_close(found, expected)
    assert_close(torch.autograd.grad(found, x, weights), torch.autograd.grad(expected, x, weights), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("std", [lambda x: x.std(1), lambda x: x.std(correction=0), lambda x: torch.std_mean(x, 1)[0]])
def test_a_deviation_holds_where_its_variance_overflows(std):
    x = torch.randn(2, 3, requires_grad=True)
    found, expected = compiled(std)(x * 1e25), std(x.double() * 1e25).float()
    assert_close(found / 1e25, expected / 1e25)
    assert_close(*(torch.autograd.grad(each.sum(), x)[0] / 1e25 for each in (found, expected)))


def test_norms_hold_where_squares_overflow():
    def function(x):
        return torch.native_layer_norm(x, (3,), None, None, 1e-5)[2] * x, F.normalize(x)

    x = torch.randn(2, 3) * 1e25
    assert_close(compiled(function)(x), function(x.double()), rtol=1e-5, atol=1e-5, check_dtype=False)


def test_a_product_of_halves_is_scaled_before_it_is_rounded():
    def function(term, a, b):
        return torch.baddbmm(term, a, b, beta=0, alpha=1 / 64), torch.addmm(term[0], a[0], b[0], beta=0, alpha=1 / 64)

    inputs = [torch.full(shape, 64, dtype=torch.float16) for shape in [(1, 2, 2), (1, 2, 64), (1, 64, 2)]]
    assert all((result == 4096).all() for result in compiled(function)(*inputs))


def test_an_op_that_gannet_lacks_splits_the_plan():
    def function(x):
        return torch.special.bessel_j0(x.detach() * 2).mul(x).exp(), x.sin()

    explanation = gannet.explain(function, torch.randn(5))
    assert [(each.operator, each.calls) for each in explanation.fallbacks] == [("aten.special_bessel_j0.default", 1)]
    assert len(explanation.profiles) == 2 and "special_bessel_j0.default: gannet lacks this operator" in str(explanation)
    assert_like_eager(function, tracked(5))


def test_explain_lists_the_backward_pass_and_leaves_gradients_alone():
    x = tracked(1, 1, 6, 6)
    explanation = gannet.explain(lambda x: F.avg_pool2d(x, 2, divisor_override=3), x)
    assert [each.operator for each in explanation.fallbacks] == ["aten.avg_pool2d.default", "aten.avg_pool2d_backward.default"]
    assert "divisor_override" in explanation.fallbacks[0].reason and x.grad is None


def test_pytorch_finds_its_own_layouts_between_plans():
    def function(x, weight):
        features = F.conv2d(x, weight).relu()
        return torch.fft.rfft(features.view(2, -1)).abs(), features.as_strided((3, 5), (7, 2), 11) * 2, features

    assert_like_eager(function, tracked(2, 3, 6, 6), tracked(4, 3, 3, 3))


def test_a_custom_op_runs_in_pytorch_and_may_mutate():
    @torch.library.custom_op("gannet_tests::double_", mutates_args=["x"])
    def double_(x: torch.Tensor) -> None:
        x.numpy()[...] *= 2

    def function(x):
        y = x + 1
        before = y.sin()
        double_(y)
        return before, y.cos()

    assert_like_eager(function, torch.randn(3, 4))


def test_other_devices_stay_with_pytorch():
    def function(x, elsewhere):
        return x.exp(), F.silu(elsewhere) @ elsewhere.T

    inputs = torch.randn(3), torch.empty(2, 3, device="meta")
    here, there = compiled(function)(*inputs)
    assert_close(here, inputs[0].exp())
    assert there.is_meta and there.shape == (2, 2)
    assert {each.reason for each in gannet.explain(function, *inputs).fallbacks} == {"a tensor is on meta"}


@pytest.mark.parametrize("dynamic", [None, True])
def test_changing_shapes(dynamic):
    layer = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.2, batch_first=True)

    def function(x, repeats):
        length = x.shape[1]
        y = layer(x + torch.arange(length)[:, None] / length, is_causal=False)
        return F.pad(y[:, length // 2 :], (0, 0, 1, 0)).repeat(repeats, 1, 1).flatten(1) * length**0.5

    ours = compiled(function, dynamic=dynamic)
    for step, (batch, length) in enumerate([(2, 5), (3, 8), (4, 11), (3, 8), (7, 4)]):
        with torch.compiler.set_stance("fail_on_recompile" if step > 1 else "default"):
            assert_like_eager(function, tracked(batch, length, 16), batch + 1, ours=ours)


def test_more_shapes_than_plans_are_kept():
    ours = compiled(lambda x: x.cumsum(0)[-1] + x.shape[0], dynamic=True)
    for length in [*range(2, 80), 2]:
        assert ours(torch.ones(length)).item() == 2 * length


def test_shapes_and_numbers_that_depend_on_values():
    def function(x):
        return x[x > 0].exp().sum() + x.sin() * (x > 0).sum().item()

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True, capture_scalar_outputs=True):
        ours = compiled(function)
        for _ in range(3):
            assert_like_eager(function, tracked(9), ours=ours)


def test_a_float_argument_that_changes():
    ours = compiled(lambda x, scale: x * scale + 1)
    for scale in (0.5, 2.0, -3.25, 7.0):
        assert_close(ours(torch.ones(3), scale), torch.ones(3) * scale + 1)


def test_branches():
    def function(x):
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x * 2,)) + 1

    ours = compiled(function)
    for sign in (1.0, -1.0):
        assert_like_eager(function, torch.full((3,), sign, requires_grad=True), ours=ours)


def test_autocast():
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.GELU(), nn.Flatten(2), nn.Linear(16, 16), nn.LayerNorm(16))

    def function(x):
        with torch.autocast("cpu", torch.bfloat16):
            y = model(x)[:, None]
            return F.scaled_dot_product_attention(y, y, y), F.mse_loss(y, y.flip(0))

    x = tracked(4, 3, 6, 6)
    assert not gannet.explain(function, x).fallbacks
    assert_like_eager(function, x, tolerance=0.1)
    with torch.autocast("cpu", torch.bfloat16):
        assert compiled(model)(x).dtype == model(x).dtype == torch.bfloat16


@pytest.mark.parametrize("requires_grad", [False, True])
def test_outputs_alias_as_in_eager_code(requires_grad):
    def function(x):
        y = x.exp()
        return x[1], x.clone(), y, y.T, y.clone(), x.exp(), torch.zeros(2, 3), torch.zeros(2, 3), x.float() + 0

    x = torch.randn(2, 3, requires_grad=requires_grad)
    assert sharing([x, *compiled(function)(x)]) == sharing([x, *function(x)])


@pytest.mark.parametrize("default", [torch.float32, torch.float64, torch.bfloat16])
def test_integers_are_compared_with_a_float_in_the_default_dtype(default):
    torch.set_default_dtype(default)
    try:
        assert_like_eager(lambda x: (x == 2.0**24, x > 256.0), torch.tensor([257, 2**24, 2**24 + 1]))
    finally:
        torch.set_default_dtype(torch.float32)


def test_an_output_that_is_a_view_of_another():
    def function(x):
        y = x.exp()[:, 1::2][1:2].expand(4, 4)
        return y, y.detach()

    assert_like_eager(function, tracked(4, 8))


def test_writing_to_an_output_changes_neither_later_calls_nor_gradients():
    ours = compiled(lambda x: (torch.arange(4.0) * 2, x.clone(), x.exp().clone()))
    x = tracked(4)
    constant, same, exponential = ours(x)
    constant.zero_(), same.detach().zero_(), exponential.mul_(2)
    assert_close(ours(x)[:2], (torch.arange(4.0) * 2, x))
    assert x.all()
    assert_close(torch.autograd.grad(exponential.sum(), x)[0], 2 * x.exp())


def test_a_copy_of_a_slice_does_not_keep_the_whole():
    row = compiled(lambda x: x.exp()[3].clone())(torch.randn(100, 8))
    assert row.untyped_storage().nbytes() == 8 * 4


def test_mutated_inputs():
    def function(cache, position, x, counter):
        old = cache.clone()
        cache[:, position] = x
        cache[0, ::2].mul_(2)
        cache.T[1].add_(1)
        counter += 1
        return old.sum(1) + cache.sum(1)

    assert_like_eager(function, torch.randn(2, 6), torch.tensor([4, -1]), torch.randn(2, 2), torch.tensor(3))


def test_inputs_that_overlap():
    def function(a, b):
        a.add_(1)
        return a * b

    ours, theirs = torch.arange(6.0), torch.arange(6.0)
    assert_close((compiled(function)(ours[:4], ours[2:]), ours), (function(theirs[:4], theirs[2:]), theirs))


def test_buffers_follow_training_and_eval():
    eager = nn.Sequential(nn.Conv1d(2, 4, 3), nn.BatchNorm1d(4), nn.InstanceNorm1d(4, track_running_stats=True), nn.Dropout(0.3))
    model = copy.deepcopy(eager)
    ours = compiled(model)
    for is_training in (True, True, False, True):
        model.train(is_training), eager.train(is_training)
        assert_like_eager(eager, tracked(3, 2, 9), ours=ours, tolerance=1e-3)
        assert_close(model.state_dict(), eager.state_dict())


def test_frozen_weights_get_no_gradient():
    model = nn.Sequential(nn.Conv2d(2, 2, 1), nn.LayerNorm(3))
    model[0].weight.requires_grad_(False), model[1].bias.requires_grad_(False)
    compiled(model)(torch.randn(1, 2, 3, 3)).square().sum().backward()
    assert [each.grad is None for each in model.parameters()] == [True, False, False, True]


def test_changed_weights_are_seen():
    model = nn.Sequential(nn.Conv2d(4, 4, 3), nn.Flatten(), nn.Linear(4, 40))
    x, ours = torch.randn(1, 4, 3, 3), compiled(model)
    changes = [
        lambda weight: weight.mul_(2),
        lambda weight: weight.data.add_(1),
        lambda weight: weight.detach().numpy().fill(0.5),
        lambda weight: setattr(weight, "data", torch.randn_like(weight)),
        lambda weight: model.load_state_dict({name: torch.randn_like(each) for name, each in model.state_dict().items()}),
        lambda weight: model.load_state_dict({name: each + 1 for name, each in model.state_dict().items()}, assign=True),
    ]
    with torch.no_grad():
        for change in changes:
            for layer in (0, 2):
                ours(x)
                change(model[layer].weight)
                assert_close(ours(x), model(x), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("rows", [1, 64])
def test_no_weight_is_copied(rows):
    explanation = gannet.explain(nn.Linear(256, 512, bias=False), tracked(rows, 256))
    assert kernels(explanation) == {"matmul"}


LAYOUTS = {
    "transposed": lambda x: x.permute(2, 0, 1),
    "sliced": lambda x: x[1:, ::2, 1:4],
    "broadcast": lambda x: x[:1].expand(4, 5, 6),
    "overlapping": lambda x: x.flatten().unfold(0, 7, 2)[None],
    "empty": lambda x: x[:0],
    "negated": lambda x: torch.complex(x, x).conj().imag,
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_inputs_in_any_strides(layout):
    def function(x, mask):
        return torch.where(mask, x, 1.0).softmax(-1) @ x.mT

    x = LAYOUTS[layout](torch.randn(4, 5, 6))
    mask = (torch.rand(x.shape[-1], 2) > 0.5)[:, 0]
    assert_close(compiled(function)(x, mask), function(x, mask))


@pytest.mark.parametrize("layout", ["transposed", "sliced", "broadcast"])
@pytest.mark.parametrize("probability", [0.0, 0.1, 0.75, 1.0])
def test_dropout_draws_what_eager_code_draws(layout, probability):
    def function(x):
        x = LAYOUTS[layout](x)
        return F.dropout(x, probability) + torch.rand_like(x) + F.dropout(x.exp(), probability) * torch.randn_like(x)

    found, expected = outcome(compiled(function), [x := tracked(4, 5, 6)]), outcome(function, [x])
    assert_close(found, expected)


def test_long_masks_match_wherever_the_generator_stands():
    ours = compiled(lambda x: F.dropout(x, 0.3), dynamic=True)
    # The longest has elements at which the first of two words does not decide.
    for drawn_before, count in [(0, 2), (1, 312), (623, 313), (624, 1249), (5, 1 << 23)]:
        masks = []
        for function in (ours, lambda x: F.dropout(x, 0.3)):
            torch.manual_seed(count), torch.rand(drawn_before), torch.randn(())
            masks.append((function(torch.ones(count)) > 0, function(torch.ones(count)) > 0, torch.randn(3)))
        assert all(map(torch.equal, *masks))
    assert len(gannet.explain(lambda x: F.dropout(x.exp(), 0.5).sin(), torch.ones(9)).profiles) == 1


def test_checkpointing_with_dropout():
    def function(x, gain):
        return checkpoint(lambda x: F.dropout(F.rms_norm(F.layer_norm(x, (6,)), (6,), gain).sin(), 0.4), x, use_reentrant=False).exp()

    assert_like_eager(function, tracked(5, 6), tracked(6))


@pytest.mark.parametrize("transform", ["vmap", "grad", "jvp", "hessian"])
def test_function_transforms_inside(transform):
    def loss(x):
        return F.rms_norm(F.softmax(x, -1), (4,), eps=1e-3).sin().sum()

    function = {
        "vmap": torch.vmap(loss),
        "grad": torch.vmap(torch.func.grad(loss)),
        "jvp": lambda x: torch.func.jvp(loss, (x,), (x.cos(),)),
        "hessian": torch.func.hessian(loss),
    }[transform]
    x = torch.randn(3, 4)
    assert_close(compiled(function)(x), function(x), rtol=1e-4, atol=1e-4)


def test_a_second_backward_pass_and_a_compiled_optimiser():
    eager = nn.Linear(3, 2)
    model, x = copy.deepcopy(eager), torch.randn(4, 3)
    for module, wrap in ((eager, lambda f: f), (model, lambda f: torch.compile(f, backend="gannet"))):
        optimizer = torch.optim.AdamW(module.parameters(), lr=0.1)
        forward, step = wrap(module), wrap(optimizer.step)
        for _ in range(3):
            optimizer.zero_grad()
            loss = forward(x).square().sum()
            loss.backward(retain_graph=True), loss.backward()
            step()
    assert_close(model.state_dict(), eager.state_dict())


@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU])
def test_recurrent_layers(layer):
    eager = layer(3, 4)
    x = torch.randn(5, 2, 3)
    assert_close(torch.compile(lambda x: eager(x.sin())[0].cos(), backend="gannet")(x), eager(x.sin())[0].cos())


def test_a_loop_over_slices_is_put_together_once():
    def function(x):
        return sum(x[step] * step for step in range(8)) + x[1:3].sum(0)

    assert_like_eager(function, tracked(8, 3))
    assert gannet.explain(function, tracked(8, 3)).profiles[1].count("slice_backward") == 1


@pytest.mark.parametrize("index", [-1, 4])
@pytest.mark.parametrize(
    "function",
    [
        lambda x, index: F.embedding(index, x),
        lambda x, index: x.index_select(0, index),
        lambda x, index: x.gather(0, index[:, None]),
        lambda x, index: x.scatter(0, index[:, None], 1.0),
        lambda x, index: F.cross_entropy(x[:1], index),
    ],
)
def test_an_index_out_of_range_raises(function, index):
    ours, x = compiled(function), torch.randn(4, 4)
    with pytest.raises(gannet.OutOfRangeError, match=str(index)) as raised:
        ours(x, torch.tensor([index]))
    assert isinstance(raised.value, IndexError) and isinstance(raised.value, RuntimeError)
    assert_close(ours(x, torch.tensor([3])), function(x, torch.tensor([3])))


def test_other_failures_are_exceptions():
    with pytest.raises(gannet.GannetError, match="zero"):
        compiled(lambda a, b: a // b)(torch.tensor([1]), torch.tensor([0]))
    with pytest.raises(MemoryError):
        compiled(lambda x: x[:, None, None] + x[:, None] + x)(torch.ones(1 << 15))


EDGES = torch.tensor([0.0, -0.0, 1.0, -1.0, 0.5, 2.5, -2.5, 1e-6, 1e30, -1e30, float("inf"), -float("inf"), float("nan")])


def test_nan_and_infinity():
    def function(a, b):
        paired = (a.maximum(b), a.clamp(b, None), a % b, a.fmod(b), a // b, a**b, a.atan2(b), a > b, a.logical_and(b))
        both = torch.stack(torch.broadcast_tensors(a, b), -1)
        reduced = (*both.max(-1), *both.min(-1), *both.sort(stable=True), both.softmax(-1), both.logsumexp(-1))
        return *paired, *reduced, a.sign(), a.relu(), a.round(), F.elu(a), F.hardtanh(a), F.leaky_relu(a), a**0, a**0.5, a**-2, a.bool()

    inputs = EDGES[:, None], EDGES
    for place, pair in enumerate(zip(compiled(function)(*inputs), function(*inputs))):
        assert_close(*pair, equal_nan=True, msg=lambda text, place=place: f"result {place}: {text}")

    # PyTorch's own norm in f32 is infinite wherever a square is.
    pairs = torch.cartesian_prod(EDGES, EDGES)
    assert_close(compiled(lambda x: x.norm(dim=-1))(pairs), pairs.double().norm(dim=-1).float(), equal_nan=True)


def test_promotion_and_large_integers():
    def function(small, large, half, flag):
        comparisons = small > 2.5, small == large, large == 2**53 + 1, half == 0.1, half < large[0], flag >= small
        sums = small + 200, small * large, large + 1, half * large, flag + flag, flag * 2.5, small / 2, flag.sum(), small.cumsum(0)
        return *comparisons, *sums, large.div(-7, rounding_mode="trunc"), torch.full((2,), 2**62 + 1) + large[:2], large.amax(), half.byte()

    inputs = (
        torch.tensor([1, 3, 255], dtype=torch.uint8),
        torch.tensor([2**53 + 1, 2**53, -(2**60) - 3]),
        torch.tensor([0.1, 3.0, -2.0], dtype=torch.bfloat16),
        torch.tensor([True, False, True]),
    )
    assert_close(compiled(function)(*inputs), function(*inputs), rtol=0, atol=0)


def test_operators_that_opinfo_has_no_float_samples_of():
    def function(x, whole):
        rounded = [torch.ops.aten.div.Scalar_mode(each, -2, rounding_mode=mode) for each in (x, whole) for mode in ("floor", "trunc")]
        return *rounded, x.fmod(0.3), whole.fmod(-3), torch.remainder(7, whole), whole & 5, whole | 6, whole ^ 3, whole ^ whole.flip(0)

    inputs = tracked(8), torch.arange(-4, 4) * 3 + 1
    assert not gannet.explain(function, *inputs).fallbacks
    assert_like_eager(function, *inputs)
