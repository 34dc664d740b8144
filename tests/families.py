"""Every family with two well-separated states, beside the same laws from SciPy."""

from typing import Any, NamedTuple

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from scipy import stats
from scipy.special import logsumexp

import bayes_hmm as bh

INITIAL = np.array([0.6, 0.4])
TRANSITION = np.array([[0.95, 0.05], [0.08, 0.92]])


class Laplace(bh.Family):
    """A user's family from a PyMC distribution."""

    distribution = pm.Laplace
    parameters = {"mu": bh.domains.Location(), "b": bh.domains.Scale()}


class Geometric(bh.Family):
    """A user's discrete family."""

    distribution = pm.Geometric
    parameters = {"p": bh.domains.Probability(lambda mean, sd: 1 / mean)}
    support = bh.support.Support(1, 2.0**53, "a whole number, one or more", discrete=True)


class Rayleigh(bh.Family):
    """A user's family that has only a density and a NumPy sampler."""

    parameters = {"scale": bh.domains.Scale()}
    support = bh.support.POSITIVE

    def dist(self, scale):
        return pm.CustomDist.dist(
            scale,
            logp=lambda y, scale: pt.log(y / scale**2) - (y / scale) ** 2 / 2,
            random=lambda scale, rng=None, size=None: rng.rayleigh(scale, size),
        )


class LogLogistic(bh.Family):
    """A user's family whose density PyMC derives from a transformed variable."""

    parameters = {"mu": bh.domains.Location(), "s": bh.domains.Scale()}
    support = bh.support.POSITIVE

    def dist(self, mu, s):
        return pm.CustomDist.dist(
            mu, s, dist=lambda mu, s, size: pt.exp(pm.Logistic.dist(mu, s, size=size))
        )

    def located(self, y):
        return np.log(y)


OWN_FAMILIES = [Laplace, Geometric, Rayleigh, LogLogistic]


# The reference laws. Each describes one state, reads symbols as codes and gives 0 to a gap.


class Scalar:
    def __init__(self, law, mean=None):
        self.law, self.width = law, None
        self.mean = law.mean() if mean is None else mean
        self.discrete = isinstance(getattr(law, "dist", law), stats.rv_discrete)

    def log_density(self, y):
        density = self.law.logpmf if self.discrete else self.law.logpdf
        return np.where(np.isnan(y), 0.0, density(y))

    def mid_cdf(self, y, share=0.5):
        return self.law.cdf(y) - self.discrete * np.exp(self.log_density(y)) * (1 - share)


class Angle(Scalar):
    def __init__(self, mu, kappa):
        super().__init__(stats.vonmises(kappa, mu), mean=np.nan)

    def mid_cdf(self, y, share=0.5):
        return self.law.cdf(y) - self.law.cdf(-np.pi)


class Hurdle:
    width = None

    def __init__(self, psi, positive):
        self.psi, self.positive, self.mean = psi, positive, psi * positive.mean

    def log_density(self, y):
        above = np.log(self.psi) * ~np.isnan(y) + self.positive.log_density(y)
        return np.where(y == 0, np.log(1 - self.psi), above)

    def mid_cdf(self, y, share=0.5):
        above = 1 - self.psi + self.psi * self.positive.mid_cdf(y)
        return np.where(y == 0, (1 - self.psi) * share, above)


class NormalVector:
    def __init__(self, mean, cov):
        self.mean, self.cov, self.width = np.array(mean, float), np.array(cov, float), len(mean)

    def _row(self, row):
        seen = ~np.isnan(row)
        if not seen.any():
            return 0.0
        cov = self.cov[np.ix_(seen, seen)]
        return stats.multivariate_normal.logpdf(row[seen], self.mean[seen], cov)

    def log_density(self, y):
        return np.array([self._row(row) for row in y])

    def mid_cdf(self, y, share=0.5):
        return stats.norm.cdf(y, self.mean, np.sqrt(self.cov.diagonal()))


class CountVector:
    def __init__(self, n, p):
        self.n, self.p, self.mean, self.width = n, np.array(p), n * np.array(p), len(p)

    def _row(self, row):
        seen = ~np.isnan(row)
        if seen.all():
            return stats.multinomial.logpmf(row, self.n, self.p)
        counts = [*row[seen], self.n - row[seen].sum()]
        return stats.multinomial.logpmf(counts, self.n, [*self.p[seen], self.p[~seen].sum()])

    def log_density(self, y):
        return np.array([self._row(row) for row in y])

    def mid_cdf(self, y, share=0.5):
        return Scalar(stats.binom(self.n, self.p)).mid_cdf(y, share)


class Mixed:
    def __init__(self, weights, *laws):
        self.weights, self.laws, self.width = np.array(weights), laws, laws[0].width
        self.mean = self.weights @ np.array([law.mean for law in laws])

    def log_density(self, y):
        each = np.column_stack([law.log_density(y) for law in self.laws])
        return logsumexp(each, 1, b=self.weights)

    def mid_cdf(self, y, share=0.5):
        return np.stack([law.mid_cdf(y, share) for law in self.laws], -1) @ self.weights


class Product:
    def __init__(self, *laws):
        self.laws, self.mean = laws, np.hstack([law.mean for law in laws])
        self.width = len(self.mean)

    def _parts(self, y):
        cuts = np.cumsum([law.width or 1 for law in self.laws])[:-1]
        for law, part in zip(self.laws, np.split(y, cuts, axis=1), strict=True):
            yield law, part if law.width else part[:, 0]

    def log_density(self, y):
        return sum(law.log_density(part) for law, part in self._parts(y))

    def mid_cdf(self, y, share=0.5):
        return np.column_stack([law.mid_cdf(part, share) for law, part in self._parts(y)])


def gamma(mu, sigma):
    return Scalar(stats.gamma((mu / sigma) ** 2, scale=sigma**2 / mu))


def normal(mu, sigma):
    return Scalar(stats.norm(mu, sigma))


def poisson(mu):
    return Scalar(stats.poisson(mu))


def symbols(p, mean=None):
    law = stats.rv_discrete(values=(range(len(p)), p))
    return Scalar(law, mean=np.array(p) if mean is None else mean)


class Case(NamedTuple):
    known: bh.Family  # With numbers, its states in the order in which fits return them.
    blank: bh.Family  # With nothing to go on.
    laws: list[Any]  # One for each state.

    @property
    def hmm(self):
        return bh.HMM(INITIAL, TRANSITION, self.known)

    def log_density(self, y):
        """(T, K), from SciPy."""
        return np.column_stack([law.log_density(np.asarray(y, float)) for law in self.laws])


B = [[0.7, 0.2, 0.1], [0.1, 0.2, 0.7]]
MEANS = [[0.0, 1.0], [4.0, -2.0]]
COVS = [[[1.0, 0.6], [0.6, 1.5]], [[0.8, -0.3], [-0.3, 0.5]]]
SDS = np.array([[1.0, 0.5], [0.7, 1.2]])
WEIGHTS = [[0.3, 0.7], [0.6, 0.4]]
CENTRES = np.array([[[0.0, 0.0], [1.0, 6.0]], [[8.0, 0.0], [10.0, 7.0]]])

FAMILIES = {
    "Categorical": Case(bh.Categorical(B), bh.Categorical(), [symbols(p) for p in B]),
    "Bernoulli": Case(
        bh.Bernoulli([0.1, 0.85]), bh.Bernoulli(), [Scalar(stats.bernoulli(p)) for p in (0.1, 0.85)]
    ),
    "Binomial": Case(
        bh.Binomial(12, [0.2, 0.7]),
        bh.Binomial(12),
        [Scalar(stats.binom(12, p)) for p in (0.2, 0.7)],
    ),
    "Multinomial": Case(
        bh.Multinomial(8, B[::-1]), bh.Multinomial(), [CountVector(8, p) for p in B[::-1]]
    ),
    "Poisson": Case(bh.Poisson([2, 11]), bh.Poisson(), [poisson(2), poisson(11)]),
    "NegativeBinomial": Case(
        bh.NegativeBinomial([3, 30], [2, 6]),
        bh.NegativeBinomial(),
        [Scalar(stats.nbinom(2, 2 / 5)), Scalar(stats.nbinom(6, 6 / 36))],
    ),
    "Normal": Case(bh.Normal([-1, 4], [1, 0.6]), bh.Normal(), [normal(-1, 1), normal(4, 0.6)]),
    "StudentT": Case(
        bh.StudentT([3, 5], [-1, 5], [1, 0.6]),
        bh.StudentT(),
        [Scalar(stats.t(3, -1, 1)), Scalar(stats.t(5, 5, 0.6))],
    ),
    "LogNormal": Case(
        bh.LogNormal([0, 2], [0.5, 0.3]),
        bh.LogNormal(),
        [Scalar(stats.lognorm(0.5)), Scalar(stats.lognorm(0.3, scale=np.exp(2)))],
    ),
    "Exponential": Case(
        bh.Exponential([4, 0.2]), bh.Exponential(), [Scalar(stats.expon(0, x)) for x in (0.25, 5)]
    ),
    "Gamma": Case(bh.Gamma([1, 8], [0.7, 3]), bh.Gamma(), [gamma(1, 0.7), gamma(8, 3)]),
    "HurdleGamma": Case(
        bh.HurdleGamma([0.7, 0.95], [1, 8], [0.7, 3]),
        bh.HurdleGamma(),
        [Hurdle(0.7, gamma(1, 0.7)), Hurdle(0.95, gamma(8, 3))],
    ),
    "Weibull": Case(
        bh.Weibull([1.3, 4], [1, 7]),
        bh.Weibull(),
        [Scalar(stats.weibull_min(1.3)), Scalar(stats.weibull_min(4, scale=7))],
    ),
    "Beta": Case(
        bh.Beta([2, 9], [8, 3]), bh.Beta(), [Scalar(stats.beta(2, 8)), Scalar(stats.beta(9, 3))]
    ),
    "VonMises": Case(bh.VonMises([-1.5, 1], [3, 6]), bh.VonMises(), [Angle(-1.5, 3), Angle(1, 6)]),
    "MvNormal-full": Case(
        bh.MvNormal(MEANS, COVS), bh.MvNormal(), list(map(NormalVector, MEANS, COVS))
    ),
    "MvNormal-diagonal": Case(
        bh.MvNormal(MEANS, sigma=SDS),
        bh.MvNormal(covariance="diagonal"),
        [NormalVector(mu, np.diag(sd**2)) for mu, sd in zip(MEANS, SDS, strict=True)],
    ),
    "MvNormal-spherical": Case(
        bh.MvNormal(MEANS, sigma=[1.0, 0.5]),
        bh.MvNormal(covariance="spherical"),
        [NormalVector(MEANS[0], np.eye(2)), NormalVector(MEANS[1], np.eye(2) / 4)],
    ),
    "MvNormal-shared": Case(
        bh.MvNormal(MEANS, COVS[0], covariance="shared"),
        bh.MvNormal(covariance="shared"),
        [NormalVector(mu, COVS[0]) for mu in MEANS],
    ),
    "Mixture-Normal": Case(
        bh.Mixture(bh.Normal([[-6, -1], [4, 10]], [[1, 0.5], [0.7, 1]]), weights=WEIGHTS),
        bh.Mixture(bh.Normal(), 2),
        [
            Mixed(WEIGHTS[0], normal(-6, 1), normal(-1, 0.5)),
            Mixed(WEIGHTS[1], normal(4, 0.7), normal(10, 1)),
        ],
    ),
    "Mixture-Poisson": Case(
        bh.Mixture(bh.Poisson([[1, 12], [35, 80]]), weights=WEIGHTS),
        bh.Mixture(bh.Poisson(), 2),
        [Mixed(WEIGHTS[0], poisson(1), poisson(12)), Mixed(WEIGHTS[1], poisson(35), poisson(80))],
    ),
    "Mixture-Gamma": Case(
        bh.Mixture(bh.Gamma([[1, 5], [15, 40]], [[0.4, 1], [2, 5]]), weights=WEIGHTS),
        bh.Mixture(bh.Gamma(), 2),
        [
            Mixed(WEIGHTS[0], gamma(1, 0.4), gamma(5, 1)),
            Mixed(WEIGHTS[1], gamma(15, 2), gamma(40, 5)),
        ],
    ),
    "Mixture-MvNormal": Case(
        bh.Mixture(bh.MvNormal(CENTRES, [COVS, COVS]), weights=WEIGHTS),
        bh.Mixture(bh.MvNormal(), 2),
        [Mixed(WEIGHTS[state], *map(NormalVector, CENTRES[state], COVS)) for state in range(2)],
    ),
    "Independent-mixed": Case(
        bh.Independent(
            step=bh.Gamma([1, 8], [0.7, 3]),
            angle=bh.VonMises([-1.5, 1], [3, 6]),
            kind=bh.Categorical(B),
        ),
        bh.Independent(step=bh.Gamma(), angle=bh.VonMises(), kind=bh.Categorical()),
        [
            Product(gamma(1, 0.7), Angle(-1.5, 3), symbols(B[0], np.nan)),
            Product(gamma(8, 3), Angle(1, 6), symbols(B[1], np.nan)),
        ],
    ),
    "Independent-vector": Case(
        bh.Independent(count=bh.Poisson([2, 11]), place=bh.MvNormal(MEANS, COVS)),
        bh.Independent(count=bh.Poisson(), place=bh.MvNormal()),
        [
            Product(poisson(2), NormalVector(MEANS[0], COVS[0])),
            Product(poisson(11), NormalVector(MEANS[1], COVS[1])),
        ],
    ),
    "own-Laplace": Case(
        Laplace([-1, 5], [1, 0.5]),
        Laplace(),
        [Scalar(stats.laplace(-1, 1)), Scalar(stats.laplace(5, 0.5))],
    ),
    "own-Geometric": Case(
        Geometric([0.7, 0.05]), Geometric(), [Scalar(stats.geom(p)) for p in (0.7, 0.05)]
    ),
    "own-Rayleigh": Case(
        Rayleigh([1, 8]), Rayleigh(), [Scalar(stats.rayleigh(0, x)) for x in (1, 8)]
    ),
    "own-LogLogistic": Case(
        LogLogistic([0, 2], [0.2, 0.125]),
        LogLogistic(),
        [Scalar(stats.fisk(5)), Scalar(stats.fisk(8, scale=np.exp(2)))],
    ),
}


def with_gaps(y, rng, share=0.15):
    """As floats, with whole steps missing and, in a vector, single columns too."""
    y = np.array(y, float)
    y[rng.random(y.shape) < share / 2] = np.nan
    y[rng.random(len(y)) < share / 2] = np.nan
    return y
