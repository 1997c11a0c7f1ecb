"""The attribution method: when a model predicts an NPI, does it use the licensor?

This is the evidence test of Ferrando et al. (2023) on the sentences of Warstadt et al. (2019).

1. Mask the NPI. For a causal model, cut the sentence before the NPI instead.
2. Score the tokens for the NPI's logit minus the logit of its replacement word.
3. Report the licensor's reciprocal rank, and its score as a share of all absolute scores.
4. As controls, do the same for the licensor's stand-in, and for an NPI that is out of scope.
"""

from collections import Counter
from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

import numpy
from numpy.typing import NDArray

from ...errors import AltiError
from ...methods.tokens.attribution import score
from ...request.questions import Objective, Question
from ...request.request import Request
from ...text.positions import Row
from .. import samples, statistics
from ..scoreboard import ScoreRow, score_row
from ..statistics import Estimate
from .grammar import Paradigm, Sentence, paradigms

EXPLAINERS = ("alti", "alti-logit", "random")


class _Item(NamedTuple):
    """A logit difference to explain, with two masks over the tokens of its input."""

    question: Question
    is_ranked: NDArray[numpy.bool_]
    is_licensor: NDArray[numpy.bool_]


def attribution(request: Request, sentences: Sequence[Sentence], progress: bool) -> list[ScoreRow]:
    """Return one environment's rows: for each explainer, word (licensor or stand-in) and scope."""
    if request.host.kind == "encoder-decoder" or not request.host.task.has_vocabulary:
        raise AltiError("The attribution method needs a masked or a causal language model.")
    environment = sentences[0].environment
    grouped = paradigms(sentences)
    rows = []
    with samples.progress_bar(len(sentences) // 2, f"attribution, {environment}", progress) as bar:
        for scope, licensor in product((True, False), repeat=2):
            items, skipped = _items(request, grouped, licensor, scope)
            if not items and not skipped:
                continue
            word = "licensor" if licensor else "stand-in"
            place = "in" if scope else "out"
            for explainer in EXPLAINERS:
                estimates = _estimates(request, items, explainer)
                row = score_row(
                    "attribution",
                    environment,
                    estimates,
                    len(items),
                    skipped,
                    word=word,
                    scope=place,
                    explainer=explainer,
                )
                rows.append(row)
            bar.update(len(items) + skipped.total())
    return rows


def _items(
    request: Request, grouped: list[Paradigm], licensor: bool, scope: bool
) -> tuple[list[_Item], Counter[str]]:
    """Return an item for each NPI sentence with these features, and the skipped ones by reason."""
    items = []
    skipped: Counter[str] = Counter()
    for paradigm in grouped:
        with_npi = paradigm.get((licensor, scope, True))
        if with_npi is None:
            continue
        try:
            items.append(_question(request, with_npi, paradigm.get((licensor, scope, False))))
        except samples.Skip as reason:
            skipped[str(reason)] += 1
    return items, skipped


def _estimates(request: Request, items: list[_Item], explainer: str) -> dict[str, Estimate]:
    """Return the licensor's mean reciprocal rank and mean share under one explainer."""
    ranks, shares = [], []
    if items:
        all_scores = score(request, [item.question for item in items], explainer)
        for item, token_scores in zip(items, all_scores, strict=True):
            scores = token_scores.numpy()[item.is_ranked]
            is_licensor = item.is_licensor[item.is_ranked]
            ranks.append(statistics.reciprocal_rank(scores, is_licensor))
            shares.append(scores[is_licensor].sum() / (abs(scores).sum() or 1))
    return {"reciprocal_rank": statistics.mean(ranks), "share": statistics.mean(shares)}


def _question(request: Request, sentence: Sentence, replaced: Sentence | None) -> _Item:
    """Return the item for a sentence with an NPI. `replaced` has another word there."""
    if sentence.licensor_span is None or sentence.npi_span is None:
        raise samples.Skip("no word is the licensor or its stand-in")
    if replaced is None or replaced.npi_span is None:
        raise samples.Skip("the NPI has no replacement word")
    ids, (is_licensor, is_npi) = _encode(request, sentence)
    replaced_ids, (_, is_replacement) = _encode(request, replaced)
    if is_npi.sum() != 1 or is_replacement.sum() != 1:
        raise samples.Skip("the NPI or its replacement is several tokens")
    pos = int(is_npi.argmax())
    answer = ids[pos]
    incorrect = replaced_ids[is_replacement.argmax()]
    if request.host.kind == "decoder":
        ids, is_licensor = ids[:pos], is_licensor[:pos]
        if not is_licensor.any():
            raise samples.Skip("a causal model has not yet read the licensor at the NPI")
        pos -= 1
    else:
        ids[pos] = request.vocabulary.special_id("mask") or 0
    is_ranked = ~numpy.array(request.vocabulary.tokens(ids).special)
    if not (is_licensor & is_ranked).any():
        raise samples.Skip("no word is the licensor or its stand-in")
    return _Item(Question(Row(ids), [Objective(pos, answer, incorrect)]), is_ranked, is_licensor)


def _encode(request: Request, sentence: Sentence) -> tuple[list[int], NDArray[numpy.bool_]]:
    """Return a sentence's ids, and a [2, token] mask of the licensor's and the NPI's tokens."""
    tokenizer, is_decoder = request.vocabulary.tokenizer, request.host.kind == "decoder"
    if not tokenizer.is_fast:
        raise AltiError("The attribution method needs a fast tokenizer, which gives offsets.")
    encoded = tokenizer(
        sentence.text, add_special_tokens=not is_decoder, return_offsets_mapping=True
    )
    ids, offsets = list(encoded["input_ids"]), list(encoded["offset_mapping"])
    bos = request.vocabulary.special_id("bos")
    if is_decoder and bos is not None:
        ids.insert(0, bos)
        offsets.insert(0, (0, 0))
    masks = []
    for span in (sentence.licensor_span, sentence.npi_span):
        start, stop = span or (0, 0)
        masks.append([left < stop and right > start for left, right in offsets])
    return ids, numpy.array(masks)
