"""Fit a Bayesian Poisson HMM to a century of major earthquakes, and find its active periods."""

from pathlib import Path

import pandas as pd

import bayes_hmm as bh

counts = pd.read_csv(Path(__file__).parent / "data/earthquakes.csv", index_col="year")["count"]

posterior = bh.fit(counts, bh.Poisson(), states=["quiet", "moderate", "active"], random_seed=1)
print(posterior.summary())

path, _ = posterior.viterbi()
print("\nDecoded periods")
for _, period in path.groupby((path != path.shift()).cumsum()):
    first, last = period.index[[0, -1]]
    print(f"  {first}-{last}  {period.iloc[0]:<9}{counts[period.index].mean():5.1f} a year")

top, _ = bh.plots.states(posterior)
top.set_ylabel("earthquakes of magnitude 7+")
top.figure.savefig("earthquakes.png", dpi=120)
print("\nSaved earthquakes.png")
