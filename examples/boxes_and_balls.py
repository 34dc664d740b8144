"""The three classic problems, on examples 10.1 to 10.3 of Li Hang's Statistical Learning Methods.

Someone moves between boxes by a Markov chain and shows a ball from each, but never the box.
"""

import numpy as np

import bayes_hmm as bh

colours = ["red", "white"]

four_boxes = bh.HMM(
    initial=[0.25, 0.25, 0.25, 0.25],
    transition=[[0, 1, 0, 0], [0.4, 0, 0.6, 0], [0, 0.4, 0, 0.6], [0, 0, 0.5, 0.5]],
    emission=bh.Categorical([[0.5, 0.5], [0.3, 0.7], [0.6, 0.4], [0.8, 0.2]], symbols=colours),
    states=["box 1", "box 2", "box 3", "box 4"],
)
balls, boxes = four_boxes.sample(5, random_seed=1)
print(
    "Simulating:", ", ".join(f"{ball} from {box}" for ball, box in zip(balls, boxes, strict=True))
)

three_boxes = bh.HMM(
    initial=[0.2, 0.4, 0.4],
    transition=[[0.5, 0.2, 0.3], [0.3, 0.5, 0.2], [0.2, 0.3, 0.5]],
    emission=bh.Categorical([[0.5, 0.5], [0.4, 0.6], [0.7, 0.3]], symbols=colours),
    states=["box 1", "box 2", "box 3"],
)
seen = ["red", "white", "red"]
print(f"Evaluating: P({', '.join(seen)}) = {np.exp(three_boxes.log_likelihood(seen)):.6f}")

path, log_probability = three_boxes.viterbi(seen)
print(f"Decoding:   {', '.join(path)}, with probability {np.exp(log_probability):.4f}")
print(f"            but step by step, {', '.join(three_boxes.most_probable_states(seen))}")

many, _ = three_boxes.sample(1000, random_seed=2)
result = bh.baum_welch(many, start=three_boxes, max_iterations=20, tolerance=0)
print(
    f"Learning:   Baum-Welch raises log P from {result.history[0]:.2f} to {result.history[-1]:.2f}"
)
