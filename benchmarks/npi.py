"""Two checks on the NPI study's licensor pairs:  python benchmarks/npi.py [--model M] [--data DIR]

"Control" is how often a masked model prefers the licensor to its stand-in without the NPI, which
is .5 if nothing else tells the two apart, and "odds" is the mean logarithm of that preference.
"Gain" is how often the NPI raises it. "AUC" is how well the licensor's ALTI-Logit share tells the
pairs that cloze gets right.
"""

import argparse
from contextlib import suppress

import numpy

import alti_lens as al
from alti_lens.evals import samples, statistics
from alti_lens.evals.npi import attribution, cloze, grammar
from alti_lens.evals.npi.corpus import Corpus
from alti_lens.methods.tokens import attribution as attribute


def measured(model, sentences):
    """For each paradigm: the margin without the NPI, the margin with it, and the share."""
    scorer, call = cloze.LanguageModel.of(model), samples.start_request(model)
    paradigms, asked = [], []
    for p in grammar.paradigms(sentences):
        with suppress(samples.Skip, KeyError):
            asked.append(attribution._question(call, p[True, True, True], p[True, True, False]))
            paradigms.append(p)
    margins = [
        cloze._masked(
            scorer,
            [[scorer.ids(p[side, True, npi].text) for side in (True, False)] for p in paradigms],
            False,
        )
        for npi in (False, True)
    ]
    scores = attribute.score(call, [q for q, *_ in asked], "alti-logit") if asked else []
    shares = [
        float(u[marked & ranked].sum() / u[ranked].abs().sum())
        for u, (_, ranked, marked) in zip(scores, asked, strict=True)
    ]
    rows = zip(*margins, shares, strict=True)
    return numpy.array([row for row in rows if str not in map(type, row)]).reshape(-1, 3).T


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="google-bert/bert-base-cased")
    parser.add_argument("--data", help="the authors' set (default: generated sentences)")
    options = parser.parse_args()
    model, corpus = al.load(options.model), Corpus(options.data, None, None)
    print("| environment | pairs | odds | control | cloze | gain | AUC |\n" + "|---" * 7 + "|")
    for name in grammar.ENVIRONMENTS:
        if name == "simplequestions":  # No word is its licensor.
            continue
        without, margin, share = measured(model, corpus.split(name, "test"))
        if len(share):
            auc = statistics.bootstrap(statistics.roc_auc, share, margin > 0)
            wins = ((u > 0).mean() for u in (without, margin, margin - without))
            rates = (f"{figure:.2f}" for figure in (without.mean(), *wins))
            interval = "[{:.2f}, {:.2f}]".format(*auc.interval)
            print("|", " | ".join([name, str(len(share)), *rates, f"{auc.value:.2f} {interval} |"]))


if __name__ == "__main__":
    main()
