"""Operators of gannet's own, where ATen has none that matches a kernel. Their bodies run only if gannet refuses a call."""

import operator
import re
from typing import Any

import torch
from torch import Tensor, fx
from torch.library import custom_op

aten = torch.ops.aten

# What `use_own_gradients` looks for.
REPLACED = (aten.native_layer_norm_backward.default, aten.max_pool2d_with_indices_backward.default)


@custom_op("gannet::rms_norm", mutates_args=())
def _rms_norm(x: Tensor, shape: list[int], weight: Tensor | None, eps: float) -> Tensor:
    return torch.rms_norm(x, shape, weight, eps).contiguous()


@custom_op("gannet::rms_norm_backward", mutates_args=())
def _rms_norm_backward(grad: Tensor, x: Tensor, shape: list[int], weight: Tensor | None, eps: float) -> tuple[Tensor, Tensor]:
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    last_axes = list(range(-len(shape), 0))
    scale = (wide.square().mean(last_axes, keepdim=True) + eps).rsqrt()
    normalised = wide * scale
    weighted = grad.to(wide.dtype) if weight is None else grad.to(wide.dtype) * weight
    for_x = scale * (weighted - normalised * (weighted * normalised).mean(last_axes, keepdim=True))
    return for_x.to(x.dtype).contiguous(), (grad * normalised).sum_to_size(shape).to(x.dtype).contiguous()


def _save_for_rms_norm(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, ctx.shape, weight, ctx.eps = inputs
    ctx.save_for_backward(x, weight)


def _rms_norm_gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, weight = ctx.saved_tensors
    for_x, for_weight = _rms_norm_backward(grad, x, ctx.shape, weight, ctx.eps)
    return for_x, None, None if weight is None else for_weight, None


_rms_norm.register_fake(lambda x, shape, weight, eps: x.new_empty(x.shape))
_rms_norm_backward.register_fake(lambda grad, x, shape, weight, eps: (x.new_empty(x.shape), x.new_empty(shape)))
_rms_norm.register_autograd(_rms_norm_gradients, setup_context=_save_for_rms_norm)


@custom_op(
    "gannet::layer_norm_backward",
    mutates_args=(),
    schema="(Tensor grad, Tensor x, SymInt[] shape, Tensor? weight, Tensor? bias, float eps, bool[3] wanted) -> (Tensor, Tensor, Tensor)",
)
def _layer_norm_backward(
    grad: Tensor, x: Tensor, shape: list[int], weight: Tensor | None, bias: Tensor | None, eps: float, wanted: list[bool]
) -> Any:
    _, mean, scale = aten.native_layer_norm(x, shape, weight, bias, eps)
    return aten.native_layer_norm_backward(grad, x, shape, mean, scale, weight, bias, wanted)


@custom_op("gannet::max_pool2d_backward", mutates_args=())
def _max_pool2d_backward(
    grad: Tensor, x: Tensor, kernel: list[int], stride: list[int], padding: list[int], dilation: list[int], ceil_mode: bool
) -> Tensor:
    options = (kernel, stride, padding, dilation, ceil_mode)
    return aten.max_pool2d_with_indices_backward(grad, x, *options, aten.max_pool2d_with_indices(x, *options)[1])


def use_own_gradients(joint: fx.GraphModule) -> None:
    """gannet's backward kernels find a norm's statistics and a pooling's choices again, which is cheaper than saving them."""
    for node in joint.graph.find_nodes(op="call_function", target=aten.native_layer_norm_backward.default):
        grad, x, shape, mean, _, weight, bias, wanted = node.args
        if forward := _maker(mean, aten.native_layer_norm.default, x):
            node.target = torch.ops.gannet.layer_norm_backward.default
            node.args = (grad, x, shape, weight, bias, forward.args[4], wanted)
    for node in joint.graph.find_nodes(op="call_function", target=aten.max_pool2d_with_indices_backward.default):
        if _maker(node.args[7], aten.max_pool2d_with_indices.default, node.args[1]):
            node.target = torch.ops.gannet.max_pool2d_backward.default
            node.args = node.args[:7]


def _maker(result: Any, target: Any, x: Any) -> fx.Node | None:
    """The node of which `result` is one result, if that applies `target` to `x` on the CPU."""
    node = result.args[0] if result.target is operator.getitem else result
    return node if node.target is target and node.args[0] is x and x.meta["val"].is_cpu else None


# An operator of ours has no rules for these transforms.
_TRANSFORMS = re.compile("functorch|forward_ad|dual|jvp|autograd.grad")


def keep_rms_norms_whole(module: fx.GraphModule) -> None:
    """On the CPU, PyTorch spells an RMS norm out before it differentiates it."""
    graphs = [part for part in module.modules() if isinstance(part, fx.GraphModule)]
    calls = [(part, node) for part in graphs for node in part.graph.nodes if node.op == "call_function"]
    norms = [(part, node) for part, node in calls if node.target in (torch.rms_norm, torch.nn.functional.rms_norm)]
    if not norms or any(_TRANSFORMS.search(f"{node.target.__module__}.{node.name}") for _, node in calls):
        return
    for part, node in norms:
        given = dict(zip(("input", "normalized_shape", "weight", "eps"), node.args)) | dict(node.kwargs)
        x, shape, weight, eps = given["input"], given["normalized_shape"], given.get("weight"), given.get("eps")
        examples: list[Any] = [each.meta.get("example_value") for each in (node, x, weight) if isinstance(each, fx.Node)]
        if all(_is_plain(example, like=examples[0]) for example in examples) and not isinstance(eps, fx.Node):
            default_eps = torch.finfo(torch.promote_types(examples[0].dtype, torch.float32)).eps
            node.target = torch.ops.gannet.rms_norm.default
            node.args, node.kwargs = (x, shape, weight, default_eps if eps is None else eps), {}
            part.recompile()


def _is_plain(example: Any, like: Any) -> bool:
    is_tensor = type(example) is torch._subclasses.FakeTensor and example.is_cpu and example.is_floating_point()
    return is_tensor and example.dtype == like.dtype and torch._prims_common.is_contiguous_or_false(example)
