"""Infer pi, A and B on the genome of phage lambda, and split it into segments."""

from itertools import groupby
from pathlib import Path

import bayes_hmm as bh

_, *lines = (Path(__file__).parent / "data/lambda_phage.fasta").read_text().splitlines()
genome = "".join(lines)

posterior = bh.fit(genome, bh.Categorical(), n_states=2, random_seed=1)
print(posterior.summary(kind="stats", round_to=6))

hmm = posterior.point_estimate()
path, _ = hmm.viterbi(genome)
print("\nSegments")
start = 0
for state, steps in groupby(path):
    bases = genome[start : start + len(list(steps))]
    gc = (bases.count("G") + bases.count("C")) / len(bases)
    print(f"  {start + 1:>6}-{start + len(bases):<6} state {state}  {gc:.0%} GC")
    start += len(bases)

top, _ = bh.plots.states(posterior)
top.figure.savefig("lambda_phage.png", dpi=120)
print("\nSaved lambda_phage.png")
