"""The back end of `torch.compile`. AOTAutograd makes functional ATen graphs of both passes, and each is then split."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import default_partition

from gannet import _native
from gannet._decompositions import decompositions
from gannet._explain import RECORDING, Explanation
from gannet._host import FALLBACK, IS_GANNETS, IS_PLAN, host_module
from gannet._operators import keep_rms_norms_whole, use_own_gradients
from gannet._placement import IN_ANY_LAYOUT, Placement

_native.share_threads_with(torch._C.__file__)

# The key in a node's `meta` of its place in the graph of both passes.
_JOINT_PLACE = "gannet_joint_place"


def backend(module: fx.GraphModule, example_inputs: Sequence[Any], **settings: Any) -> Callable[..., Any]:
    """What `backend="gannet"` names. PyTorch warns of a `mode` or `options`, which are for its own compiler."""
    keep_rms_norms_whole(module)
    compiler = aot_autograd(fw_compiler=_compile, partition_fn=_partition, decompositions=decompositions())
    # Where one output is a view of another, a replay would repeat the views that made the other. Strides cannot go wrong.
    with torch._functorch.config.patch(view_replay_for_aliased_outputs=False):
        return compiler(module, example_inputs, **settings)


def _partition(joint: fx.GraphModule, inputs: Any, *, num_fwd_outputs: int, **options: Any) -> tuple[fx.GraphModule, fx.GraphModule]:
    """The forward and the backward pass. What only gannet reads of the saved values stays in the layout that gannet gave it."""
    use_own_gradients(joint)
    for place, node in enumerate(joint.graph.nodes):
        node.meta[_JOINT_PLACE] = place
    forward, backward = default_partition(joint, inputs, num_fwd_outputs=num_fwd_outputs, **options)

    _declare_repeated_draws(backward.graph)
    placement = Placement(backward.graph)
    private = {node.meta.get(_JOINT_PLACE) for node in backward.graph.find_nodes(op="placeholder") if node not in placement.visible}
    outputs = forward.graph.output_node().args[0]
    assert isinstance(outputs, Sequence)
    returned = set(outputs[:num_fwd_outputs])
    for saved in outputs[num_fwd_outputs:]:
        if isinstance(saved, fx.Node) and saved not in returned:
            saved.meta[IN_ANY_LAYOUT] = saved.meta.get(_JOINT_PLACE, -1) in private
    return forward, backward


def _declare_repeated_draws(backward: fx.Graph) -> None:
    """A checkpointed block draws its masks again, and the partitioner leaves those nodes without examples."""
    for node in backward.find_nodes(op="call_function", target=torch._prims.rng_prims.run_with_rng_state):
        if node.args[1] is torch.ops.aten.bernoulli.p:
            node.meta.setdefault("val", node.args[2].meta["val"])


def _compile(module: fx.GraphModule, _: Sequence[Any]) -> Callable[[list[Any]], Any]:
    host = host_module(module)

    def run(inputs: list[Any]) -> Any:
        explanation = RECORDING.get()
        return host.forward(inputs) if explanation is None else _Timer(host, explanation).run(inputs)

    # It takes its inputs as one list and empties that, so that they can be freed.
    run._boxed_call = True  # type: ignore[attr-defined]
    return run


class _Timer(fx.Interpreter):
    """Runs a host module node by node, for `explain`."""

    def __init__(self, host: fx.GraphModule, explanation: Explanation) -> None:
        super().__init__(host)
        self.extra_traceback = False
        self.explanation = explanation

    def run_node(self, node: fx.Node) -> Any:
        if not callable(node.target):
            return super().run_node(node)
        args, kwargs = self.fetch_args_kwargs_from_env(node)
        if IS_PLAN in node.meta:
            kwargs = {"profiles": self.explanation.profiles}
        start = time.perf_counter()
        result = node.target(*args, **kwargs)
        seconds = time.perf_counter() - start
        if IS_GANNETS in node.meta:
            self.explanation.gannet_seconds += seconds
        else:
            self.explanation.pytorch_seconds += seconds
        if FALLBACK in node.meta:
            self.explanation._note(str(node.target), node.meta[FALLBACK], seconds)
        return result
