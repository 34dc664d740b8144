"""Each library's way of doing each job, as ``{job: function}``. A function returns its answer.

"Baum-Welch" takes a number of iterations and answers with the transition matrix.
"""

import logging
import warnings

import numpy as np

import bayes_hmm as bh


def ours(case):
    hmm, y, data = case.hmm, case.y, {} if case.lengths is None else {"lengths": case.lengths}

    def train(iterations):
        with warnings.catch_warnings(action="ignore"):
            options = {"max_iterations": iterations, "tolerance": 0, "progressbar": False}
            return bh.baum_welch(y, start=hmm, **options, **data).hmm.transition

    return {
        "log_likelihood": lambda: hmm.log_likelihood(y, **data),
        "smooth": lambda: hmm.smooth(y, **data),
        "viterbi": lambda: hmm.viterbi(y, **data)[0],
        "Baum-Welch": train,
        "sample": lambda: hmm.sample(len(y), random_seed=0),
    }


def hmmlearn(case, implementation="scaling"):
    from hmmlearn import hmm as models

    logging.getLogger("hmmlearn").setLevel(logging.ERROR)
    e, name = case.hmm.emission, case.family.split()[0]
    y = case.y.reshape(len(case.y), -1)

    def model(iterations=1):
        options = {"n_components": case.hmm.n_states, "implementation": implementation}
        options |= {"init_params": "", "n_iter": iterations, "tol": -np.inf}
        if name == "Categorical":
            made, values = (
                models.CategoricalHMM(n_features=e.p.shape[1], **options),
                {"emissionprob_": e.p},
            )
        elif name == "Multinomial":
            made, values = models.MultinomialHMM(n_trials=e.n, **options), {"emissionprob_": e.p}
        elif name == "Poisson":
            made, values = models.PoissonHMM(**options), {"lambdas_": e.mu[:, None]}
        elif name == "Normal":
            made, values = (
                models.GaussianHMM(**options),
                {"means_": e.mu[:, None], "covars_": e.sigma[:, None] ** 2},
            )
        elif name == "MvNormal":
            made, values = (
                models.GaussianHMM(covariance_type="full", **options),
                {"means_": e.mu, "covars_": e.cov},
            )
        else:
            made = models.GMMHMM(n_mix=e.n_components, **options)
            values = {
                "weights_": e.weights,
                "means_": e.mu[..., None],
                "covars_": e.sigma[..., None] ** 2,
            }
            made._init = lambda *_: None  # It would run k-means, whatever init_params says.
        for key, value in (
            values | {"startprob_": case.hmm.initial, "transmat_": case.hmm.transition}
        ).items():
            setattr(made, key, np.array(value))
        if name != "Categorical":
            made.n_features = y.shape[1]
        return made

    fixed = model()
    return {
        "log_likelihood": lambda: fixed.score(y, case.lengths),
        "smooth": lambda: fixed.predict_proba(y, case.lengths),
        "viterbi": lambda: fixed.decode(y, case.lengths)[1],
        "Baum-Welch": lambda iterations: model(iterations).fit(y, case.lengths).transmat_,
        "sample": lambda: fixed.sample(len(y), random_state=0),
    }


def hmmlearn_log(case):
    return hmmlearn(case, "log")


def dynamax(case):
    """Its model classes, jitted, with the data on the device. Ragged data is padded and masked."""
    import jax

    jax.config.update("jax_cpu_enable_async_dispatch", False)  # This halves its short calls.
    import jax.numpy as jnp
    from dynamax import hidden_markov_model as dx

    e, k, name = case.hmm.emission, case.hmm.n_states, case.family.split()[0]
    if name == "Categorical":
        model, given = dx.CategoricalHMM(k, 1, e.p.shape[1]), {"emission_probs": e.p[:, None]}
    elif name == "Multinomial":
        model, given = dx.MultinomialHMM(k, 1, e.p.shape[1], e.n), {"emission_probs": e.p[:, None]}
    elif name == "Poisson":
        model, given = dx.PoissonHMM(k, 1), {"emission_rates": e.mu[:, None]}
    elif name == "Normal":
        model, given = (
            dx.DiagonalGaussianHMM(k, 1),
            {"emission_means": e.mu[:, None], "emission_scale_diags": e.sigma[:, None]},
        )
    elif name == "MvNormal":
        model, given = (
            dx.GaussianHMM(k, e.mu.shape[1]),
            {"emission_means": e.mu, "emission_covariances": e.cov},
        )
    else:
        model = dx.DiagonalGaussianMixtureHMM(k, e.n_components, 1)
        given = {
            "emission_weights": e.weights,
            "emission_means": e.mu[..., None],
            "emission_scale_diags": e.sigma[..., None],
        }
    given |= {"initial_probs": case.hmm.initial, "transition_matrix": case.hmm.transition}
    params, props = model.initialize(**{key: jnp.asarray(x) for key, x in given.items()})
    lengths = np.array([len(case.y)]) if case.lengths is None else case.lengths
    mask = np.arange(lengths.max()) < lengths[:, None]
    padded = np.empty((*mask.shape, *model.emission_shape), case.y.dtype)
    padded[...] = case.y[0].reshape(model.emission_shape)
    padded[mask] = case.y.reshape(len(case.y), *model.emission_shape)
    y, seen = jnp.asarray(padded), jnp.asarray(mask)

    def job(algorithm):
        def one(params, y, seen):
            initial, transition, density = model._inference_args(params, y, None)
            if name == "Categorical":  # Its own class would one-hot encode every symbol.
                density = jnp.log(params.emissions.probs[:, 0].T)[y[:, 0]]
            return algorithm(
                initial, transition, density if case.lengths is None else density * seen[:, None]
            )

        def call(leaves, y, seen=None):
            given = jax.tree.unflatten(tree, leaves)
            if seen is None:
                return one(given, y[0], None)
            return jax.vmap(one, (None, 0, 0))(given, y, seen)

        # A flat list of arrays is the quickest to hand over.
        (leaves, tree), compiled = jax.tree.flatten(params), jax.jit(call)
        arguments = (leaves, y) if case.lengths is None else (leaves, y, seen)
        return lambda: compiled(*arguments).block_until_ready()

    @jax.jit
    def iterate(params, y):
        statistics, _ = jax.vmap(lambda one: model.e_step(params, one))(y)
        counts = statistics[1].sum(0)
        state = model.initialize_m_step_state(params, props)
        return model.m_step(params, props, statistics, state)[0], counts / counts.sum(
            1, keepdims=True
        )

    def train(iterations):
        current = params
        for _ in range(iterations):
            current, transition = iterate(current, y)
        return transition.block_until_ready()

    simulate, key = jax.jit(lambda key: model.sample(params, key, len(case.y))), jax.random.key(0)
    jobs = {
        "log_likelihood": job(lambda *a: dx.hmm_filter(*a).marginal_loglik),
        "smooth": job(lambda *a: dx.hmm_smoother(*a).smoothed_probs),
        "viterbi": job(dx.hmm_posterior_mode),
        "Baum-Welch": train,
        "sample": lambda: jax.block_until_ready(simulate(key)),
    }
    if case.family == "Categorical 5000":
        del jobs["Baum-Welch"]  # It one-hot encodes the symbols, and is 1,000 times slower.
    return jobs | {"mask": mask if case.lengths is not None else None}
