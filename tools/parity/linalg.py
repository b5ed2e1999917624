"""Compares the residuals of gannet's factorisations with LAPACK's, on hard matrices. It needs NumPy and SciPy.

Residuals are taken in extended precision, relative to the sizes of what is multiplied. One of LAPACK's that is below the
dtype's epsilon counts as that, since it may be exactly zero by luck.
"""

import os
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import scipy.linalg as lapack
from gannet_side import ROOT

Array = np.ndarray[Any, Any]
MOST_RATIO = 10
SIZES = [1, 2, 3, 6, 8, 9, 17, 40, 100, 200]
DTYPES = [np.float64, np.float32, np.complex128, np.complex64]
CARGO = ["cargo", "run", "--quiet", "-p", "gannet-parity", "--bin", "parity-linalg", "--"]
rng = np.random.default_rng(0)


def adjoint(a: Array) -> Array:
    return np.asarray(a.conj().T)


def normal(rows: int, columns: int, dtype: Any) -> Array:
    real = rng.standard_normal((rows, columns))
    return real + 1j * rng.standard_normal((rows, columns)) if np.issubdtype(dtype, np.complexfloating) else real


def spectra(n: int, dtype: Any, deficient: bool) -> Iterator[tuple[str, Array]]:
    """Singular values, as far apart as the dtype can tell from a singular matrix unless that is allowed."""
    most = 12 if deficient or np.finfo(dtype).bits == 64 else 4
    for digits in range(0, most + 1, 4):
        yield f"graded-1e{digits}", np.logspace(0, -digits, n)
    yield "repeated", np.repeat([3.0, 1.0, 10.0**-most], n // 3 + 1)[:n]
    yield "clustered", 1 + np.arange(n) * np.finfo(dtype).eps
    if deficient:
        yield "half-rank", np.arange(n) < n // 2 + 0.0
        yield "rank-one", np.arange(n) < 1.0


def matrices(method: str, n: int, dtype: Any) -> Iterator[tuple[str, Array]]:
    hermitian = method in ("cholesky", "eigh", "eigvalsh")
    oblong = method in ("qr", "svd", "svdvals", "lstsq", "pinv")
    for rows, columns in [(n, n), (2 * n + 1, n), (n, n + 3)] if oblong else [(n, n)]:
        for name, values in spectra(n, dtype, oblong or method.startswith("eig")):
            left, right = (np.linalg.qr(normal(side, n, dtype))[0] for side in (rows, columns))
            signs = rng.choice([-1, 1], n) if method.startswith("eig") else 1
            a = (left * (values * signs)) @ adjoint(left if hermitian else right)
            a = (a + adjoint(a)) / 2 if hermitian else np.linalg.qr(a)[1] if method == "solve_triangular" else a
            yield f"{rows}x{columns}-{name}", a.astype(dtype)


def size(x: Array) -> float:
    return float(np.sqrt((abs(x) ** 2).sum())) or 1.0


def misfit(found: Array, wanted: Array, scale: float) -> float:
    return float(np.sqrt((abs(found - wanted) ** 2).sum())) / scale


def skewness(q: Array) -> float:
    return misfit(adjoint(q) @ q, np.eye(q.shape[1]), q.shape[1] ** 0.5)


def solved(a: Array, b: Array, x: Array) -> float:
    return misfit(a @ x, b, size(a) * size(x))


def fitted(a: Array, b: Array, x: Array) -> float:
    """How far the residual is from orthogonal to the columns."""
    return misfit(adjoint(a) @ (a @ x), adjoint(a) @ b, size(a) * (size(a) * size(x) + size(b)))


def invariants(a: Array, values: Array) -> float:
    """The squares of a matrix's eigenvalues or singular values add up to those of its elements."""
    return abs(size(values) - size(a)) / size(a)


def cutoff(a: Array) -> float:
    return float(max(a.shape) * np.finfo(a.dtype).eps)


# For each method, LAPACK's results for (a, b), and the residual of results.
METHODS: dict[str, tuple[Callable[..., Any], Callable[..., float]]] = {
    "cholesky": (lambda a, _: [lapack.cholesky(a, lower=True)], lambda a, _, f: misfit(f @ adjoint(f), a, size(a))),
    "solve": (lambda a, b: [lapack.lu_solve(lapack.lu_factor(a), b)], solved),
    "solve_triangular": (lambda a, b: [lapack.solve_triangular(a, b)], solved),
    "inverse": (
        lambda a, _: [lapack.lu_solve(lapack.lu_factor(a), np.eye(len(a), dtype=a.dtype))],
        lambda a, _, x: solved(a, np.eye(len(a)), x),
    ),
    "qr": (lambda a, _: lapack.qr(a, mode="economic"), lambda a, _, q, r: max(misfit(q @ r, a, size(a)), skewness(q))),
    "eigh": (lambda a, _: lapack.eigh(a, driver="evd"), lambda a, _, w, v: max(misfit(a @ v, v * w, size(a)), skewness(v))),
    "eigvalsh": (lambda a, _: [lapack.eigvalsh(a, driver="evd")], lambda a, _, w: invariants(a, w)),
    "svd": (
        lambda a, _: lapack.svd(a, full_matrices=False),
        lambda a, _, u, s, v: max(misfit(u * s @ v, a, size(a)), skewness(u), skewness(adjoint(v))),
    ),
    "svdvals": (lambda a, _: [lapack.svdvals(a)], lambda a, _, s: invariants(a, s)),
    "lstsq": (lambda a, b: [lapack.lstsq(a, b, cond=cutoff(a))[0]], fitted),
    "pinv": (lambda a, _: [lapack.pinv(a, rtol=cutoff(a))], lambda a, _, x: misfit(a @ x @ a, a, size(a) ** 2 * size(x))),
}


def residual(method: str, arrays: list[Array]) -> float:
    wide = [array.astype(np.clongdouble if np.iscomplexobj(array) else np.longdouble) for array in arrays]
    return METHODS[method][1](*wide)


def main() -> int:
    cases: dict[str, list[Array]] = {}
    for method in METHODS:
        for dtype in DTYPES:
            # Complex products in extended precision are slow.
            for n in SIZES[:-1] if np.issubdtype(dtype, np.complexfloating) else SIZES:
                for name, a in matrices(method, n, dtype):
                    cases[f"{method} {dtype.__name__} {name}"] = [a, normal(len(a), 3, dtype).astype(dtype)]
    with tempfile.TemporaryDirectory() as folder:
        given, found = Path(folder, "given.npz"), Path(folder, "found.npz")
        named: dict[str, Any] = {f"{case} {name}": x for case, pair in cases.items() for name, x in zip("ab", pair, strict=True)}
        np.savez(given, **named)
        command = [os.environ["GANNET_PARITY"]] if "GANNET_PARITY" in os.environ else CARGO
        subprocess.run([*command, given, found], cwd=ROOT, check=True)
        results = dict(np.load(found))

    ratios: dict[str, list[tuple[float, str]]] = defaultdict(list)
    for case, (a, b) in cases.items():
        method = case.split()[0]
        theirs = list(METHODS[method][0](a, b))
        ours = [results.get(f"{case} {at}", np.full_like(x, np.nan)) for at, x in enumerate(theirs)]
        ratio = residual(method, [a, b, *ours]) / max(residual(method, [a, b, *theirs]), float(np.finfo(a.dtype).eps))
        ratios[method].append((np.inf if np.isnan(ratio) else ratio, case))
    for method, all_ratios in ratios.items():
        worst, case = max(all_ratios)
        median = np.median([ratio for ratio, _ in all_ratios])
        print(f"{method}: {len(all_ratios)} matrices, median {median:.2f} times LAPACK's, worst {worst:.2f} ({case})")
    return int(any(max(all_ratios)[0] > MOST_RATIO for all_ratios in ratios.values()))


if __name__ == "__main__":
    sys.exit(main())
