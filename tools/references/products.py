"""Matrix products, Einstein summation and distances."""

import torch
from draw import INF, NAN, Shape, floats, integers, uniform
from suite import Suite
from torch import Tensor

MATMULS: list[tuple[Shape, Shape]] = [
    ((1, 1), (1, 1)),
    ((3, 4), (4, 5)),
    ((5,), (5,)),
    ((4,), (4, 3)),
    ((3, 4), (4,)),
    ((4,), (2, 4, 3)),
    ((2, 3, 4), (4,)),
    ((2, 3, 4), (4, 5)),
    ((3, 4), (2, 4, 5)),
    ((2, 1, 3, 4), (3, 4, 2)),
    ((0, 4), (4, 3)),
    ((3, 0), (0, 2)),
    ((0, 2, 3), (3, 2)),
    ((7, 1), (1, 19)),
    # Products with a vector, and with sides on either side of the kernels' tiles and blocks.
    ((1031,), (1031,)),
    ((1, 263), (263, 131)),
    ((131, 263), (263, 1)),
    ((2, 67), (67, 131)),
    ((5, 19), (19, 17)),
    ((16, 32), (32, 64)),
    ((13, 33), (33, 65)),
    ((67, 9), (9, 3)),
    ((9, 1031), (1031, 11)),
    ((97, 131), (131, 101)),
    ((37, 3, 3), (37, 3, 3)),
    ((3, 19, 35), (3, 35, 21)),
]
EINSUMS: list[tuple[str, list[Shape]]] = [
    ("ij->ji", [(3, 4)]),
    ("ij->", [(3, 4)]),
    ("ijk->j", [(2, 3, 4)]),
    ("ii", [(4, 4)]),
    ("ii->i", [(4, 4)]),
    ("iij->ji", [(3, 3, 2)]),
    ("i,i", [(67,), (67,)]),
    ("i,j->ij", [(3,), (4,)]),
    ("ij,jk", [(3, 4), (4, 5)]),
    ("kj,Aj", [(3, 4), (2, 4)]),
    ("ij,ij->ij", [(3, 4), (3, 1)]),
    ("ij,kl->li", [(2, 3), (4, 2)]),
    (",ij->j", [(), (2, 3)]),
    ("ij,jk->ik", [(3, 0), (0, 2)]),
    ("bij, bjk -> bik", [(2, 3, 4), (2, 4, 5)]),
    ("...ij,...jk->...ik", [(2, 1, 3, 4), (3, 4, 2)]),
    ("i...,i", [(3, 2, 4), (3,)]),
    ("bhqd,bhkd->bhqk", [(2, 2, 7, 19), (2, 2, 9, 19)]),
    ("bn,anm,bm->ba", [(2, 3), (4, 3, 5), (2, 5)]),
    ("ab,bc,cd,da->", [(2, 3), (3, 4), (4, 2), (2, 2)]),
    ("ab,bc,cd,de,ef,fg->ag", [(2, 3), (3, 2), (2, 4), (4, 2), (2, 3), (3, 2)]),
]


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """The weight is `[in, out]`."""
    return x @ weight if bias is None else x @ weight + bias


def matmuls(suite: Suite) -> None:
    op = suite.op("matmul", torch.matmul)
    for left, right in MATMULS:
        op.case(uniform(left, -1, 1), uniform(right, -1, 1))
    op.values(floats([[1, INF], [NAN, 2], [3, 4]]), floats([[1, 0, 2], [2, 0, -1]]))
    for dtype in (torch.int64, torch.int32):
        op.case(integers([5, 19], -30000, 30000, dtype), integers([19, 7], -30000, 30000, dtype))
    for left, right in [((2, 3), (2, 3)), ((), (3,)), ((3,), (4,)), ((2, 3, 4), (3, 4, 5))]:
        op.error(uniform(left), uniform(right))
    op.error(uniform([2, 2]), integers([2, 2], 0, 5))

    for name in ("linear", "linear_mixed"):
        op = suite.op(name, linear)
        for rows, inputs, outputs in [([], 4, 3), ([3], 4, 5), ([2, 3], 7, 1), ([0], 3, 2), ([1], 131, 67), ([3, 13], 35, 67)]:
            for bias in (uniform([outputs]), None):
                op.case(uniform([*rows, inputs], -1, 1), uniform([inputs, outputs], -1, 1), bias)
        op.error(uniform([2, 3]), uniform([4, 3]), None)
        op.error(uniform([2, 3]), uniform([3, 4]), uniform([3]))

    op = suite.op("linear_mixed", lambda x, weight, bias: linear(x, weight.double(), bias), floats=["f32"])
    for dtype in (torch.float16, torch.bfloat16):
        for count in (1, 19):
            op.case(uniform([count, 67], -1, 1), uniform([67, 35], -1, 1).to(dtype), uniform([35]))


def einsums(suite: Suite) -> None:
    op = suite.op("einsum", lambda *operands, equation: torch.einsum(equation, *operands))
    for equation, shapes in EINSUMS:
        op.case(*(uniform(shape, -1, 1) for shape in shapes), equation=equation)
    for equation in ("ij,ij->i", "ij,jk->il", "ij->ij", "ijk,jk->i", "ij,jk->ii"):
        op.error(uniform([2, 3]), uniform([3, 4]), equation=equation)


def differences(a: Tensor, b: Tensor) -> Tensor:
    """Between each point of `a` and each of `b`. `torch.cdist` has no second derivative."""
    return a.unsqueeze(-2) - b.unsqueeze(-3)


def geometry(suite: Suite) -> None:
    distances = {"cdist": lambda a, b: differences(a, b).norm(dim=-1), "cdist_squared": lambda a, b: differences(a, b).square().sum(-1)}
    for name, reference in distances.items():
        op = suite.op(name, reference)
        for left, right in [((4, 3), (5, 3)), ((2, 1, 3, 4), (3, 2, 4)), ((0, 3), (2, 3)), ((19, 35), (21, 35))]:
            op.case(uniform(left), uniform(right))
        points = uniform([4, 3])
        op.but(derivatives=1).case(points, points)
        op.but(floats=["f64", "f32"], derivatives=1).case(uniform([4, 3]) + 4096, uniform([5, 3]) + 4096)
        op.error(uniform([2, 3]), uniform([2, 4]))

    op = suite.op("kron", torch.kron)
    for left, right in [((2, 3), (4, 2)), ((3,), (2, 2)), ((2, 1, 2), (3, 2))]:
        op.case(uniform(left), uniform(right))

    op = suite.op("cross", lambda a, b, axis: torch.linalg.cross(a, b, dim=axis))
    for left, right, axis in [((3,), (3,), 0), ((37, 3), (1, 3), -1), ((2, 3, 4), (2, 3, 4), 1)]:
        op.case(uniform(left), uniform(right), axis=axis)
    op.error(uniform([2]), uniform([2]), axis=0)
