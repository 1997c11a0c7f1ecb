"""The sixth method: when a model weighs an NPI, does it look at the licensor?"""

from collections import Counter
from collections.abc import Sequence
from itertools import product
from typing import Any

import numpy

from ...errors import AltiError
from ...methods.tokens import attribution as attribute
from ...request.questions import Objective, Question
from ...request.request import Request
from ...text.positions import Row
from .. import samples, statistics
from ..scoreboard import Scores, score_row
from .grammar import Sentence, paradigms

EXPLAINERS = ("alti", "alti-logit", "random")


def attribution(request: Request, sentences: Sequence[Sentence], progress: bool) -> list[Scores]:
    """Rank the licensor in one environment. The logit is the NPI's minus its replacement's."""
    if request.host.kind == "encoder-decoder" or not request.host.task.has_vocabulary:
        raise AltiError("The attribution method needs a masked or a causal language model.")
    name, rows = sentences[0].environment, []
    with samples.bar(len(sentences) // 2, f"attribution, {name}", progress) as bar:
        for scope, licensor in product((True, False), repeat=2):
            asked, skipped = [], Counter[str]()
            for paradigm in paradigms(sentences):
                if (licensor, scope, True) in paradigm:
                    try:
                        both = (
                            paradigm[licensor, scope, True],
                            paradigm.get((licensor, scope, False)),
                        )
                        asked.append(_question(request, *both))
                    except samples.Skip as reason:
                        skipped[str(reason)] += 1
            if not asked and not skipped:
                continue
            word, place = "licensor" if licensor else "stand-in", "in" if scope else "out"
            about: dict[str, Any] = {"word": word, "scope": place}
            for explainer in EXPLAINERS:
                ranks, shares = [], []
                questions = [question for question, *_ in asked]
                scores = attribute.score(request, questions, explainer) if asked else []
                for values, (_, ranked, marked) in zip(scores, asked, strict=True):
                    values, marked = values.numpy()[ranked], marked[ranked]
                    ranks.append(statistics.reciprocal_rank(values, marked))
                    shares.append(values[marked].sum() / (abs(values).sum() or 1))
                estimates = {
                    "reciprocal_rank": statistics.mean(ranks),
                    "share": statistics.mean(shares),
                }
                about["explainer"] = explainer
                rows.append(score_row("attribution", name, estimates, len(ranks), skipped, **about))
            bar.update(len(asked) + skipped.total())
    return rows


def _question(
    request: Request, sentence: Sentence, replaced: Sentence | None
) -> tuple[Question, Any, Any]:
    """Give the logit to explain, the tokens that are ranked, and the licensor's among them."""
    if sentence.licensor_span is None or sentence.npi_span is None:
        raise samples.Skip("no word is the licensor or its stand-in")
    if replaced is None or replaced.npi_span is None:
        raise samples.Skip("the NPI has no replacement word")
    vocabulary, is_decoder = request.vocabulary, request.host.kind == "decoder"
    (ids, marks), (others, other_marks) = (_encode(request, s) for s in (sentence, replaced))
    at, other_at = (numpy.flatnonzero(flags[1]) for flags in (marks, other_marks))
    if len(at) != 1 or len(other_at) != 1:
        raise samples.Skip("the NPI or its replacement is several tokens")
    pos = int(at[0])
    answer, incorrect, marked = ids[pos], others[other_at[0]], marks[0]
    if is_decoder:
        if not marked[:pos].any():
            raise samples.Skip("a causal model has not yet read the licensor at the NPI")
        ids, marked, pos = ids[:pos], marked[:pos], pos - 1
    else:
        ids[pos] = vocabulary.special_id("mask") or 0
    ranked = ~numpy.array(vocabulary.tokens(ids).special)
    if not (marked & ranked).any():
        raise samples.Skip("no word is the licensor or its stand-in")
    return Question(Row(ids), [Objective(pos, answer, incorrect)]), ranked, marked


def _encode(request: Request, sentence: Sentence) -> tuple[list[int], Any]:
    """Give a sentence's ids, and which of them lie in the licensor's span and in the NPI's."""
    tokenizer, is_decoder = request.vocabulary.tokenizer, request.host.kind == "decoder"
    if not tokenizer.is_fast:
        raise AltiError("The attribution method needs a fast tokenizer, which gives offsets.")
    encoded = tokenizer(
        sentence.text, add_special_tokens=not is_decoder, return_offsets_mapping=True
    )
    ids, offsets = list(encoded["input_ids"]), list(encoded["offset_mapping"])
    if is_decoder and (bos := request.vocabulary.special_id("bos")) is not None:
        ids, offsets = [bos, *ids], [(0, 0), *offsets]
    spans = (span or (0, 0) for span in (sentence.licensor_span, sentence.npi_span))
    return ids, numpy.array([[a < stop and b > start for a, b in offsets] for start, stop in spans])
