"""Measure how well `al.graph` finds the neurons that matter: `python benchmarks/graphs.py MODEL`.

For each prompt, the top measured nodes are zeroed together in the real model.
"""

import statistics
import sys

import torch

import alti_lens as al

# A prompt, its answer and a contrast.
PROMPTS = [
    ("The capital of Japan is the city of", " Tokyo", " Paris"),
    ("Tiger Woods is famous for playing", " golf", " tennis"),
    ("People in Brazil mostly speak", " Portuguese", " English"),
    ("The opposite of hot is", " cold", " big"),
    ("The dogs near the old house", " are", " is"),
    ("The author of these books", " is", " are"),
    ("When Anna and Tom went to the shop, Tom gave a pen to", " Anna", " Tom"),
    ("Monday, Tuesday, Wednesday,", " Thursday", " Sunday"),
    ("one, two, three, four,", " five", " nine"),
    ("The iPhone is made by", " Apple", " Google"),
    ("The Colosseum stands in the city of", " Rome", " London"),
    ("My sister said that", " she", " he"),
    ("The boy fell and hurt", " himself", " herself"),
    ("Bees are kept for their", " honey", " milk"),
    ("Romeo and Juliet was written by William", " Shakespeare", " Smith"),
    ("The colour of fresh grass is", " green", " red"),
    ("He is neither rich", " nor", " or"),
    ("Yesterday morning the children", " were", " are"),
    ("The Earth goes round the", " sun", " house"),
    ("Berlin is the capital of", " Germany", " Spain"),
]


def main(name):
    model, rows = al.load(name), []
    for prompt, answer, incorrect in PROMPTS:
        graph = al.graph(model, prompt, answer, incorrect, heads=False, progress=False)
        top = graph.top(50)
        with al.edit(model, dict.fromkeys(top.name[:20], 0.0)), torch.no_grad():
            left = float(al.alti_logit(model, prompt, answer, incorrect).logit)
        nodes = graph.nodes.set_index("name")
        error = (graph.edges.groupby("receiver").score.sum() - nodes.activation).abs().max()
        removed = 1 - left / graph.objective, float(graph.removed) / graph.objective
        rows.append((*removed, top.score.rank().corr(top.effect.rank()), error))
    *columns, errors = zip(*rows, strict=True)
    titles = "removed by the top 20", "removed by the top 50", "rank correlation"
    for title, column in zip(titles, columns, strict=True):
        print(f"{title}: median {statistics.median(column):.2f}, least {min(column):.2f}")
    print(f"largest error of a sum: {max(errors):.1e}")


if __name__ == "__main__":
    main(sys.argv[1])
