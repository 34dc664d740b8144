"""How often do default settings reach the best known fit of each real case?

Run ``python -m tests.calibration.optima [case ...]`` with BAYES_HMM_REFERENCE_DATA set. It fails
if any case is reached on fewer than 19 of 20 seeds.
"""

import os
import sys
from pathlib import Path

from tests.optima import PLAIN, REGRESSIONS

SEEDS, NEEDED = 20, 19


def main(names: list[str]) -> bool:
    reference, optima = Path(os.environ["BAYES_HMM_REFERENCE_DATA"]), PLAIN | REGRESSIONS
    print(f"{'case':26}{'reached':>8}{'target':>13}{'worst':>13}{'best':>13}")
    passed = True
    for name in names or optima:
        optimum = optima[name]
        results = [optimum.fit(reference, seed) for seed in range(SEEDS)]
        reached = sum(map(optimum.reached_by, results))
        found = [result.log_likelihood for result in results]
        figures = "".join(f"{x:13.4f}" for x in (optimum.log_likelihood, min(found), max(found)))
        print(f"{name:26}{reached:5}/{SEEDS}{figures}", flush=True)
        passed &= reached >= NEEDED
    return passed


if __name__ == "__main__":
    sys.exit(not main(sys.argv[1:]))
