"""Fourier transforms. An `axis` does not count the last one of a complex tensor, which holds its two parts."""

from collections.abc import Sequence

import torch
from complex_numbers import as_reals, complex_op
from draw import Shape, uniform
from suite import Suite
from torch import Tensor

# Powers of two, products of small primes, and primes that are too large for a butterfly of their own.
LENGTHS = (1, 2, 3, 4, 5, 7, 8, 12, 16, 30, 49, 64, 67, 121, 262, 360, 1024, 1031)
SIGNALS: list[tuple[Shape, int]] = [*(((length,), 0) for length in LENGTHS), ((3, 10), -1), ((9, 4), 0), ((2, 6, 19), 1), ((19, 16), 1)]
GRIDS: list[tuple[Shape, list[int]]] = [((4, 6), [0, 1]), ((2, 5, 7), [-2, -1]), ((3, 2, 8), [2, 0]), ((3, 4, 5), [0, 1, 2])]


def half_spectrum(shape: Shape, axis: int) -> Tensor:
    """Any complex numbers, so the imaginary parts that a real signal cannot have must be ignored."""
    halved = list(shape)
    halved[axis] = shape[axis] // 2 + 1
    return uniform([*halved, 2])


def irfftn(z: Tensor, axes: Sequence[int], len: int) -> Tensor:
    return torch.fft.irfftn(z, [*(z.shape[axis] for axis in axes[:-1]), len], axes)


def transforms(suite: Suite) -> None:
    for name, reference in {"fft": lambda z, axis: torch.fft.fft(z, dim=axis), "ifft": lambda z, axis: torch.fft.ifft(z, dim=axis)}.items():
        op = complex_op(suite, name, reference)
        for shape, axis in SIGNALS:
            op.case(uniform([*shape, 2]), axis=axis)
        op.error(uniform([4, 2]), axis=1)

    op = suite.op("rfft", lambda x, axis: as_reals(torch.fft.rfft(x, dim=axis)))
    for shape, axis in SIGNALS:
        op.case(uniform(shape), axis=axis)
    op.error(uniform([]), axis=0)

    op = complex_op(suite, "irfft", lambda z, axis, len: torch.fft.irfft(z, len, axis))
    for shape, axis in SIGNALS:
        op.case(half_spectrum(shape, axis), axis=axis, len=shape[axis])
    op.error(uniform([4, 2]), axis=0, len=9)

    forward = complex_op(suite, "fftn", lambda z, axes: torch.fft.fftn(z, dim=axes))
    inverse = complex_op(suite, "ifftn", lambda z, axes: torch.fft.ifftn(z, dim=axes))
    real_forward = suite.op("rfftn", lambda x, axes: as_reals(torch.fft.rfftn(x, dim=axes)))
    real_inverse = complex_op(suite, "irfftn", irfftn)
    shift = suite.op("fftshift", lambda x, axes: torch.fft.fftshift(x, axes))
    unshift = suite.op("ifftshift", lambda x, axes: torch.fft.ifftshift(x, axes))
    for shape, axes in GRIDS:
        for op in (forward, inverse):
            op.case(uniform([*shape, 2]), axes=axes)
        for op in (real_forward, shift, unshift):
            op.case(uniform(shape), axes=axes)
        real_inverse.case(half_spectrum(shape, axes[-1]), axes=axes, len=shape[axes[-1]])


def stft(signal: Tensor, window: Tensor, hop: int, center: bool) -> Tensor:
    spectra = torch.stft(signal.reshape(-1, signal.shape[-1]), len(window), hop, window=window, center=center, return_complex=True)
    return as_reals(spectra.reshape(*signal.shape[:-1], *spectra.shape[-2:]))


def istft(spectra: Tensor, window: Tensor, hop: int, center: bool, len: int | None) -> Tensor:
    return torch.istft(torch.view_as_complex(spectra), window.numel(), hop, window=window, center=center, length=len)


def spectrograms(suite: Suite) -> None:
    op = suite.op("stft", stft)
    for center in (False, True):
        for shape, size, hop in [((16,), 4, 2), ((2, 23), 7, 3), ((2, 2, 12), 8, 9), ((403,), 50, 20)]:
            op.case(uniform(shape), uniform([size], 0, 1), hop=hop, center=center)
    op.error(uniform([3]), uniform([8]), hop=2, center=False)
    op.error(uniform([16]), uniform([4]), hop=0, center=False)

    op = suite.op("istft", istft)
    for center in (False, True):
        for batch, size, frames, hop, length in [((), 4, 5, 2, None), ((2,), 7, 4, 3, None), ((), 16, 9, 4, 29)]:
            op.case(uniform([*batch, size // 2 + 1, frames, 2]), uniform([size], 0.5, 1.5), hop=hop, center=center, len=length)
