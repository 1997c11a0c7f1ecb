"""Does fine-tuning move attribution onto the licensor and the NPI?  python benchmarks/npi_tuning.py

An acceptability classifier learns one environment, on frozen features and by fine-tuning. Each
figure is the mean part of its absolute scores, without special tokens, on sentences with an NPI.
"""

import argparse

import numpy
import torch

import alti_lens as al
from alti_lens.evals import datasets, samples, statistics
from alti_lens.evals.npi import attribution, classifiers, tuning
from alti_lens.evals.npi.corpus import Corpus
from alti_lens.evals.npi.encoders import Encoder
from alti_lens.host.loading import pretrained


def encoded(encoder, examples):
    texts, labels = zip(*examples, strict=True)
    return encoder(texts), numpy.array(labels)


def report(title, model, direction, sentences):
    call = samples.start_request(model)
    rows, marks = zip(*(attribution._encode(call, s) for s in sentences), strict=True)
    top = f"blocks.{model.config.num_hidden_layers - 1}.hook_resid_post"
    whys = al.alti_logit(model, list(rows), direction=direction, at=top, pos=0, progress=False)
    mixes = al.alti(model, list(rows), keep="rollout", progress=False)
    cells = []
    for results in (whys, mixes):
        sizes = [result.scores.abs().numpy()[1:-1] for result in results]
        shares = [mark[:, 1:-1] @ u / u.sum() for mark, u in zip(marks, sizes, strict=True)]
        for share in map(statistics.mean, numpy.transpose(shares)):
            cells.append("{:.2f} [{:.2f}, {:.2f}]".format(share.value, *share.interval))
    print("|", " | ".join([title, *cells]), "|", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="google-bert/bert-base-cased")
    parser.add_argument("--data", help="the authors' set (default: generated sentences)")
    parser.add_argument("--environment", default="adverbs")
    options = parser.parse_args()
    corpus = Corpus(options.data, None, 3200)
    model, model.tokenizer, _ = pretrained.load(options.model, head=False)
    work = datasets.cache() / "npi-work"
    encoder = Encoder(options.model, model, model.tokenizer, work, progress=False, half=True)
    train, dev = (
        [(s.text, int(s.acceptable)) for s in corpus.split(options.environment, split)]
        for split in ("train", "dev")
    )
    test = corpus.split(options.environment, "test")
    test = [s for s in test if s.npi and s.licensor_span and s.npi_span][:200]

    print("| classifier | ALTI-Logit: licensor | NPI | ALTI: licensor | NPI |")
    print("|---|---|---|---|---|")
    judge = classifiers.fit(*encoded(encoder, train), *encoded(encoder, dev))
    width = model.config.hidden_size
    odds = torch.tensor(judge(numpy.eye(width + 1, width))).float()
    report("frozen", model, odds[:-1] - odds[-1], test)
    task = tuning.Examples(train, dev)
    for seed in range(3):
        with tuning.tuned(encoder, task, tuning.TrainingRecipe(1, 2e-5, seed)) as (head, _):
            report(f"fine-tuned, seed {seed}", model, head.weight.detach().diff(dim=0)[0], test)


if __name__ == "__main__":
    main()
