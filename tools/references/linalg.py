"""Linear algebra, on matrices built to be well conditioned. With `complex`, each has a last axis of 2."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from complex_numbers import as_reals
from draw import NAN, Shape, floats, integers, representable, uniform
from suite import WIDE_FLOATS, Op, Reference, Suite
from torch import Tensor

# The kernels change above a few rows, and again above one block.
SQUARES: list[Shape] = [(1, 1), (2, 2), (3, 3), (2, 4, 4), (2, 1, 5, 5), (19, 3, 3), (9, 9), (35, 35)]
OBLONGS: list[Shape] = [(1, 1), (3, 3), (5, 3), (3, 5), (4, 1), (1, 4), (2, 6, 4), (19, 7), (7, 19)]
# Each has the shape of the matrices and that of the right sides.
SYSTEMS: list[tuple[Shape, Shape]] = [
    ((1, 1), (1, 2)),
    ((3, 3), (3, 1)),
    ((4, 4), (4,)),
    ((2, 4, 4), (4, 3)),
    ((2, 1, 3, 3), (3, 3, 2)),
    ((19, 2, 2), (19, 2, 1)),
    ((9, 9), (9, 19)),
    ((35, 35), (35, 3)),
]
SINGULAR = [[1, 2, 3], [2, 4, 6], [1, 0, 1]]
# A vector's largest entry decides its sign, so the runner-up must be smaller by this share.
CLEAR_LEAD = 0.02


def on_matrices(reference: Reference, *args: Tensor, complex: bool = False, output: int | None = None, **attrs: Any) -> list[Tensor]:
    result = reference(*(torch.view_as_complex(arg) if complex else arg for arg in args), **attrs)
    results = [result] if isinstance(result, Tensor) else list(result)
    return [as_reals(part) for part in (results if output is None else [results[output]])]


def matrix_op(suite: Suite, name: str, reference: Reference) -> Op:
    return suite.op(name, partial(on_matrices, reference))


def orthonormal(batch: Shape, rows: int, columns: int, complex: bool) -> Tensor:
    entries = torch.randn(*batch, rows, columns, dtype=torch.complex128 if complex else torch.float64)
    return torch.linalg.qr(entries).Q


def general(shape: Shape, complex: bool = False) -> Tensor:
    """Matrices whose singular values are evenly spaced from 1 to 4."""
    *batch, rows, columns = shape
    rank = min(rows, columns)
    values = torch.linspace(1, 4, rank, dtype=torch.float64)
    return representable(as_reals(orthonormal(batch, rows, rank, complex) * values @ orthonormal(batch, columns, rank, complex).mH))


def hermitian(shape: Shape, complex: bool = False, lowest: float = 1) -> Tensor:
    """Matrices whose eigenvalues are evenly spaced from `lowest` to 4."""
    *batch, size, _ = shape
    vectors = orthonormal(batch, size, size, complex)
    return representable(as_reals(hermitian_part(vectors * torch.linspace(lowest, 4, size, dtype=torch.float64) @ vectors.mH)))


def hermitian_part(a: Tensor) -> Tensor:
    return (a + a.mH) / 2


def solved(solver: Reference, a: Tensor, b: Tensor, **attrs: Any) -> Tensor:
    """Only a right side with one axis is a vector. PyTorch takes some batches of matrices for vectors too."""
    if b.dim() == 1:
        return solved(solver, a, b[:, None], **attrs)[..., 0]
    batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    return solver(a.expand(*batch, *a.shape[-2:]), b.expand(*batch, *b.shape[-2:]), **attrs)


def solve_with_status(a: Tensor, b: Tensor) -> Sequence[Tensor]:
    solution, info = torch.linalg.solve_ex(a, b)
    return solution.masked_fill(info[..., None, None] != 0, NAN), info == 0


def cholesky_or_zeros(a: Tensor) -> Tensor:
    """The runner puts zeros where the status is false."""
    factor, info = torch.linalg.cholesky_ex(hermitian_part(a))
    return factor.masked_fill(info[..., None, None] != 0, 0)


def systems(suite: Suite) -> None:
    solvers: list[tuple[str, Reference, Callable[..., Tensor], dict[str, bool]]] = [
        ("solve", torch.linalg.solve, general, {}),
        # Both triangles are filled, and only one may be read.
        ("solve_triangular", torch.linalg.solve_triangular, hermitian, {"upper": False}),
        ("solve_triangular", torch.linalg.solve_triangular, hermitian, {"upper": True}),
        ("cholesky_solve", lambda factor, b: torch.cholesky_solve(b, factor.tril()), hermitian, {}),
    ]
    for name, solver, draw, attrs in solvers:
        op = matrix_op(suite, name, partial(solved, solver))
        for shape, right in SYSTEMS:
            op.case(draw(shape), uniform(right), **attrs)
        op.case(draw([2, 4, 4], complex=True), uniform([4, 3, 2]), complex=True, **attrs)
        op.values(uniform([0, 3, 3]), uniform([3, 2]), **attrs)
        op.error(floats([[1, 0], [0, 0]]), uniform([2, 1]), **attrs)
        op.error(draw([3, 3]), uniform([2, 2]), **attrs)
        op.error(uniform([3, 2]), uniform([3, 1]), **attrs)

    op = matrix_op(suite, "solve", torch.linalg.solve)
    # Without a swap of rows the first pivot is 0.
    op.case(floats([[0, 2, 1], [1, 0, 0], [0, 1, 3]]), uniform([3, 2]))
    op.error(floats(SINGULAR), uniform([3, 1]))

    op = matrix_op(suite, "solve_with_status", solve_with_status)
    op.case(general([2, 4, 4]), uniform([2, 4, 3]))
    op.values(torch.stack([general([3, 3]), floats(SINGULAR)]), uniform([2, 3, 2]))

    op = matrix_op(suite, "inverse", torch.linalg.inv)
    for shape in SQUARES:
        op.case(general(shape))
    op.case(general([2, 3, 3], complex=True), complex=True)
    op.error(floats(SINGULAR))
    op.error(uniform([2, 3]))
    op.error(integers([2, 2], 1, 9))


def cofactor_expansion(a: Tensor) -> Tensor:
    """The determinant of 3 by 3 matrices as a polynomial, whose derivatives hold at singular ones too."""
    return (a[..., 0, :] * torch.linalg.cross(a[..., 1, :], a[..., 2, :])).sum(-1)


def determinants(suite: Suite) -> None:
    op = matrix_op(suite, "det", torch.linalg.det)
    for shape in SQUARES:
        # Halved, so that the largest stays within the range of f16.
        op.case(general(shape) / 2)
    op.case(general([2, 3, 3], complex=True), complex=True)
    op.values(uniform([0, 0]))
    op.error(uniform([2, 3]))
    matrix_op(suite, "det", cofactor_expansion).case(floats(SINGULAR))

    op = matrix_op(suite, "slogdet", torch.linalg.slogdet)
    for output in (0, 1):
        for shape in SQUARES:
            op.but(derivatives=2 * output).case(general(shape), output=output)
        op.case(general([2, 3, 3], complex=True), complex=True, output=output)
        op.values(floats([[1, 2], [2, 4]]), output=output)


def phases_of_largest(vectors: Tensor) -> Tensor:
    """The sign, or complex direction, of the largest entry of each column."""
    return vectors.gather(-2, vectors.abs().argmax(-2, keepdim=True)).sgn()


def qr(a: Tensor) -> Sequence[Tensor]:
    q, r = torch.linalg.qr(a)
    signs = r.diagonal(0, -2, -1).real.sign()
    return q * signs.unsqueeze(-2), r * signs.unsqueeze(-1)


def eigh(a: Tensor) -> Sequence[Tensor]:
    values, vectors = torch.linalg.eigh(hermitian_part(a))
    return values, vectors / phases_of_largest(vectors)


def svd(a: Tensor) -> Sequence[Tensor]:
    u, values, vh = torch.linalg.svd(a, full_matrices=False)
    phases = phases_of_largest(u)
    return u / phases, values, vh * phases.mT


def with_clear_signs(draw: Callable[[], Tensor], vectors_of: Callable[[Tensor], Tensor], complex: bool) -> Tensor:
    """Draws until rounding cannot change which entry of a vector is the largest."""
    while True:
        a = draw()
        sizes = vectors_of(torch.view_as_complex(a) if complex else a).abs().sort(-2, descending=True).values
        if (sizes[..., 1:2, :] < (1 - CLEAR_LEAD) * sizes[..., :1, :]).all():
            return a


def factorisations(suite: Suite) -> None:
    for name in ("cholesky", "cholesky_with_status"):
        op = matrix_op(suite, name, cholesky_or_zeros)
        for shape in SQUARES:
            op.case(hermitian(shape))
        op.case(hermitian([2, 4, 4], complex=True), complex=True)
        op.error(uniform([2, 3]))
    indefinite = floats([[1, 2], [2, 1]])
    op.values(torch.stack([indefinite, hermitian([2, 2])]))
    op = matrix_op(suite, "cholesky", cholesky_or_zeros)
    op.case(floats([[4, 1], [1 + 1 / 64, 3]]))
    op.error(indefinite)
    op.error(floats([[4, 2], [-1, 4]]))

    op = matrix_op(suite, "qr", qr)
    for output in (0, 1):
        for shape in [*OBLONGS, (67, 35)]:
            rows, columns = shape[-2:]
            # Derivatives depend on the condition of the leading columns.
            leading = general([*shape[:-1], min(rows, columns)])
            op.case(torch.cat([leading, uniform([*shape[:-1], max(columns - rows, 0)], -1, 1)], -1), output=output)
        op.case(general([5, 3], complex=True), complex=True, output=output)
    op.error(uniform([3]), output=0)

    op = matrix_op(suite, "eigh", eigh)
    for shape, complex in [*((shape, False) for shape in SQUARES[:5]), ((9, 9), False), ((4, 4), True)]:
        a = with_clear_signs(partial(hermitian, shape, complex, lowest=-4), lambda a: eigh(a)[1], complex)
        for output in (0, 1):
            op.case(a, complex=complex, output=output)
    op.values(floats([[2, 0, 0], [0, 3, 1], [0, 1, 3]]), output=0)
    op.error(floats([[4, 2], [-1, 4]]), output=0)

    op = matrix_op(suite, "svd", svd)
    for shape, complex in [*((shape, False) for shape in OBLONGS), ((4, 3), True)]:
        a = with_clear_signs(partial(general, shape, complex), lambda a: svd(a)[0], complex)
        for output in (0, 1, 2):
            op.case(a, complex=complex, output=output)
    op.values(floats(SINGULAR), output=1)
    op.error(uniform([3]), output=1)

    op = matrix_op(suite, "eigvalsh", lambda a: eigh(a)[0])
    for shape in SQUARES[:-1]:
        op.case(hermitian(shape, lowest=-4))
    op.values(hermitian([67, 67], lowest=-4))

    op = matrix_op(suite, "svdvals", torch.linalg.svdvals)
    for shape in OBLONGS:
        op.case(general(shape))
    op.values(general([67, 35]))


def least_squares(suite: Suite) -> None:
    # Its columns are equal, so its second singular value is rounding alone, well within the default tolerance.
    rank_one = floats([[1, 1], [2, 2], [-2, -2], [0, 0], [4, 4]])

    op = matrix_op(suite, "pinv", torch.linalg.pinv)
    for shape in OBLONGS:
        op.case(general(shape))
    op.case(general([4, 3], complex=True), complex=True)
    op.values(rank_one)
    op.values(floats([[0, 0, 0], [0, 0, 0]]))

    op = matrix_op(suite, "lstsq", lambda a, b: torch.linalg.pinv(a) @ b)
    for shape in OBLONGS:
        op.case(general(shape), uniform([shape[-2], 2]))
    op.case(general([5, 3]), uniform([2, 5, 1]))
    op.case(general([5, 3]), uniform([5]))
    op.case(general([4, 3], complex=True), uniform([4, 2, 2]), complex=True)
    op.values(rank_one, uniform([5, 2]))
    op.error(general([5, 3]), uniform([3, 1]))

    op = matrix_op(suite, "matrix_rank", torch.linalg.matrix_rank)
    for a in (general([2, 6, 4]), general([3, 5]), rank_one, floats([[0, 0], [0, 0]])):
        op.case(a)


def matrix_functions(suite: Suite) -> None:
    orders = {"frobenius": "fro", "nuclear": "nuc", "spectral": 2, "one": 1, "infinity": torch.inf}
    op = matrix_op(suite, "matrix_norm", lambda a, norm: torch.linalg.matrix_norm(a, orders[norm]))
    for norm in ("frobenius", "nuclear", "spectral"):
        for lengths in ([3, 3], [2, 5, 3], [4, 9]):
            op.case(general(lengths), norm=norm)
    for norm in ("one", "infinity"):
        # No two rows or columns have the same sum, and no entry is 0.
        op.case(floats([[1, -2, 0.5], [-3, 0.25, 2]]), norm=norm)
        op.values(uniform([2, 19, 7]), norm=norm)

    op = matrix_op(suite, "matrix_exp", torch.linalg.matrix_exp)
    for shape in SQUARES[:-1]:
        op.case(general(shape) / 2)
    op.case(general([3, 3]) / 64)
    op.case(floats([[0, 0], [0, 0]]))
    op.case(floats([[0, 1, 2], [0, 0, 3], [0, 0, 0]]))
    # A rotation by a large angle takes several squarings.
    op.but(floats=WIDE_FLOATS).case(floats([[0, -12], [12, 0]]))
    op.case(general([3, 3], complex=True) / 2, complex=True)
    op.error(uniform([2, 3]))
