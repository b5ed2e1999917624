"""Log densities. A case has the point first, and then the distribution's parameters."""

from functools import partial

import torch
from draw import Shape, integers, uniform
from linalg import hermitian
from suite import Reference, Suite
from torch import Tensor

# Each has the shape of the points and that of the parameters.
BATCHES: list[tuple[Shape, Shape]] = [((), ()), ((3, 5), (5,)), ((4,), (2, 1)), ((67,), (67,))]


def log_prob(distribution: Reference, point: Tensor, *parameters: Tensor) -> Tensor:
    return distribution(*(parameter.double() for parameter in parameters)).log_prob(point.double())


def binomial_log_prob(count: Tensor, trials: Tensor, probability: Tensor) -> Tensor:
    """PyTorch's own formula has a kink at a probability of a half, which makes its second derivative there 0."""
    failures = trials - count
    log_ways = (trials + 1).double().lgamma() - (count + 1).double().lgamma() - (failures + 1).double().lgamma()
    return log_ways + count * probability.log() + failures * (-probability).log1p()


def log_densities(suite: Suite) -> None:
    laws = torch.distributions
    normal = suite.op("Normal", partial(log_prob, laws.Normal))
    gamma = suite.op("Gamma", partial(log_prob, laws.Gamma))
    beta = suite.op("Beta", partial(log_prob, laws.Beta))
    student = suite.op("StudentT", partial(log_prob, laws.StudentT))
    poisson = suite.op("Poisson", partial(log_prob, laws.Poisson))
    binomial = suite.op("Binomial", binomial_log_prob)
    # The runner takes the softmax of the point, which puts it on the simplex.
    dirichlet = suite.op("Dirichlet", lambda logits, concentration: laws.Dirichlet(concentration).log_prob(logits.softmax(-1)))
    multivariate = suite.op(
        "MultivariateNormal", lambda x, mean, factor: laws.MultivariateNormal(mean, scale_tril=factor.tril()).log_prob(x)
    )
    for points, batch in BATCHES:
        normal.case(uniform(points), uniform(batch), uniform(batch, 0.5, 3))
        gamma.case(uniform(points, 0.25, 6), uniform(batch, 0.5, 20), uniform(batch, 0.5, 3))
        beta.case(uniform(points, 0.125, 0.875), uniform(batch, 0.5, 20), uniform(batch, 0.5, 20))
        student.case(uniform(points), uniform(batch, 1, 40), uniform(batch), uniform(batch, 0.5, 3))
        poisson.case(integers(points, 0, 30), uniform(batch, 0.5, 20))
        binomial.case(integers(points, 0, 21), integers(batch, 20, 40), uniform(batch, 0.125, 0.875))
        dirichlet.case(uniform([*points, 4], -1, 1), uniform([*batch, 4], 0.5, 5))
        multivariate.case(uniform([*points, 3]), uniform([*batch, 3]), hermitian([*batch, 3, 3]))
