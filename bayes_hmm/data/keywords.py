"""Say what a mistaken keyword should have been."""

from collections.abc import Iterable
from difflib import get_close_matches

# Our keywords, and what other libraries call them.
_SYNONYMS = {
    "max_iterations": "n_iter max_iter maxiter maxit niter iterations n_iterations num_iters",
    "tolerance": "tol threshold",
    "random_seed": "random_state seed rng key",
    "n_states": "n_components nstates num_states nbStates k",
    "n_starts": "n_init restarts n_restarts",
    "lengths": "length ntimes",
    "groups": "group by id ids subject",
    "covariates": "x exog data inputs",
    "times": "time timestamps dates",
    "known_states": "known labels",
    "initial": "startprob start_probabilities",
    "transition": "transmat transition_matrix",
    "draws": "n_samples n_draws num_samples samples",
    "tune": "warmup num_warmup burn burnin",
    "progressbar": "verbose progress",
}
_OURS = {word: ours for ours, words in _SYNONYMS.items() for word in [ours, *words.lower().split()]}


def unexpected_keyword(name: str, known: Iterable[str]) -> TypeError:
    """Return the error for a keyword that is not among the `known` ones.

    The hint may go beyond them, since a call that passes on ``**data`` has keywords of its own.
    """
    known = list(known)
    spellings = _OURS | {word: word for word in known}
    close = get_close_matches(name.lower(), spellings, n=1, cutoff=0.8)
    if close and (meant := spellings[close[0]]) != name:
        return TypeError(f"Unexpected keyword {name}=. Did you mean {meant}=?")
    return TypeError(f"Unexpected keyword {name}=. The keywords here include {', '.join(known)}")
