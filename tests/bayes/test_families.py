"""Every family through `fit`, its PyMC model and relabelling."""

import numpy as np
import pymc as pm
import pytest
from numpy.testing import assert_allclose

import bayes_hmm as bh
from tests.bayes.helpers import PYTHON, assert_recovered, flat, quick_fit
from tests.families import FAMILIES, TRANSITION

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", params=FAMILIES)
def fitted(request):
    case = FAMILIES[request.param]
    y, _ = case.hmm.sample(300, random_seed=1)
    return case, y, quick_fit(y, case.blank, 2, n_starts=8)


def test_the_truth_is_recovered(fitted):
    case, _, posterior = fitted
    draws = flat(posterior)
    assert_recovered(draws["transition"], TRANSITION)
    for name, slot in case.known.slots().items():
        if name in draws:
            assert_recovered(draws[name], getattr(slot.spec, "prior", slot.spec))


def test_the_pymc_model_has_a_gradient_and_prior_draws(fitted):
    _, y, posterior = fitted
    model = posterior.model
    start = model.initial_point()
    value, gradient = model.compile_fn([model.logp(), model.dlogp()], **PYTHON)(start)
    assert np.isfinite(value)
    assert np.isfinite(gradient).all()
    prior = pm.sample_prior_predictive(2, model=model, random_seed=1, compile_kwargs=PYTHON)
    assert prior.prior_predictive["y"].shape == (1, 2, *np.shape(y))
    assert np.isfinite(prior.prior_predictive["y"]).all()


def test_switched_labels_are_restored(fitted):
    _, _, posterior = fitted
    idata = posterior.idata.copy()
    group = idata["posterior"].to_dataset()
    switched = group
    for dims, every in [(["state", "next_state"], 2), (["component"], 3)]:
        swap = {dim: [1, 0] for dim in dims if dim in group.dims}
        other = switched.isel(swap).assign_coords(group.coords)
        switched = switched.map(lambda x, o=other, n=every: x.where(x["draw"] % n > 0, o[x.name]))
    assert not switched["transition"].equals(group["transition"])
    idata["posterior"] = switched
    restored = flat(bh.Posterior(posterior.model, idata))
    for name, x in flat(posterior).items():
        assert_allclose(restored[name], x, atol=1e-12)
