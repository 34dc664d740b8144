"""Hamilton's (1989) business-cycle model, written directly on `bh.core`.

Growth follows an AR(4) around a mean that switches, so each quarter depends on the last five
regimes. Those make 32 compound states, with a sparse transition matrix.
"""

from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import pymc as pm
import pytensor
import pytensor.tensor as pt
from scipy.optimize import minimize

import bayes_hmm as bh

growth = pd.read_csv(Path(__file__).parent / "data/hamilton_gnp.csv", index_col="quarter")["growth"]
window = np.lib.stride_tricks.sliding_window_view(growth.to_numpy(), 5)[:, ::-1]  # Newest first.
regimes = np.array(list(product([0, 1], repeat=5)))  # Likewise.
follows = (regimes[:, None, :-1] == regimes[None, :, 1:]).all(-1)

theta = pt.vector("theta", shape=(9,))
stay, mean, sigma, ar = pt.sigmoid(theta[:2]), theta[2:4], pt.exp(theta[4]), theta[5:]
moves = pt.switch(np.eye(2), stay[:, None], 1 - stay[:, None])
stationary = (1 - stay[::-1]) / (2 - stay.sum())

initial = stationary[regimes[:, -1]] * moves[regimes[:, 1:], regimes[:, :-1]].prod(1)
transition = follows * moves[regimes[:, :1], regimes[:, 0]]
weights = pt.concatenate([[1.0], -ar])
log_emission = pm.logp(pm.Normal.dist(mean[regimes] @ weights, sigma), (window @ weights)[:, None])

loss = -bh.core.log_likelihood(initial, transition, log_emission)
recession = bh.core.smooth(initial, transition, log_emission) @ (regimes[:, 0] == 0)
evaluate = pytensor.function([theta], [loss, pt.grad(loss, theta), recession])

best = minimize(lambda x: evaluate(x)[:2], [1, 2, -0.5, 1, 0, 0, 0, 0, 0], jac=True)
print(f"log-likelihood {-best.fun:.4f}")
print(f"mean growth {best.x[2]:.3f} in recession and {best.x[3]:.3f} in expansion")

probability = pd.Series(evaluate(best.x)[2], growth.index[4:])
inside = probability > 0.5
for _, quarters in probability[inside].groupby((~inside).cumsum()):
    print(f"  recession {quarters.index[0]}-{quarters.index[-1]}")
