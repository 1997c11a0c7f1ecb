"""Cloze: does the language model itself prefer the acceptable sentence?"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...errors import AltiError
from ...host.adapters import adapt
from ...host.loading import pretrained
from ...text.positions import Padded, Row
from .. import samples, statistics
from ..scoreboard import Scores, score_row
from .grammar import CONTRASTS, MinimalPair

_TOKENS = 1024


@dataclass(frozen=True)
class LanguageModel:
    name: str
    tokenizer: Any
    masked: bool
    logits: Callable[[Padded], Any]

    @classmethod
    def of(cls, model: Any, **loading: Any) -> "LanguageModel":
        if isinstance(model, str):
            inner, tokenizer, masked = pretrained.load(model, head=True, **loading)

            def logits(model_inputs: Padded) -> Tensor:
                ids, mask = (
                    model_inputs.ids.to(inner.device),
                    model_inputs.mask.long().to(inner.device),
                )
                return inner(ids, attention_mask=mask).logits

            return cls(model, tokenizer, masked, logits)
        host = adapt(model)
        if host.kind == "encoder-decoder" or not host.task.has_vocabulary:
            raise AltiError("Cloze needs a masked or a causal language model.")
        tokenizer, stack = host.vocabulary.tokenizer, host.wiring.stacks[0].name
        return cls(
            host.name,
            tokenizer,
            host.kind == "encoder",
            lambda model_inputs: host.forward({stack: model_inputs}),
        )

    def ids(self, text: str) -> tuple[int, ...]:
        ids = self.tokenizer(text, add_special_tokens=self.masked)["input_ids"]
        # Without a start token, the first word would have no probability.
        start = [self.tokenizer.bos_token_id, self.tokenizer.eos_token_id]
        return tuple(ids if self.masked else [k for k in start if k is not None][:1] + ids)

    def run(
        self, rows: Sequence[tuple[int, ...]], progress: bool
    ) -> Iterator[tuple[tuple[int, ...], Tensor]]:
        pending = sorted(set(rows), key=lambda ids: (len(ids), ids))
        with samples.bar(len(pending), "cloze", progress) as bar:
            while pending:
                group = [
                    pending.pop() for _ in range(min(len(pending), 1 + _TOKENS // len(pending[-1])))
                ]
                with torch.no_grad():
                    logits = self.logits(Padded.of([Row(list(ids)) for ids in group]))
                if not logits.isfinite().all():
                    raise AltiError("The model's logits hold NaN or infinity. Use float32.")
                yield from zip(group, logits, strict=True)
                bar.update(len(group))


def cloze(model: LanguageModel, pairs: Sequence[MinimalPair], progress: bool) -> list[Scores]:
    encoded = [(model.ids(pair.good), model.ids(pair.bad)) for pair in pairs]
    margins = (_masked if model.masked else _causal)(model, encoded, progress)
    cells: dict[tuple[str, str], list[float | str]] = {}
    for pair, margin in zip(pairs, margins, strict=True):
        cells.setdefault((pair.environment, pair.contrast), []).append(margin)
    rows = []
    for name, contrast in sorted(cells, key=lambda key: (key[0], CONTRASTS.index(key[1]))):
        right = [margin > 0 for margin in cells[name, contrast] if not isinstance(margin, str)]
        skipped = Counter(margin for margin in cells[name, contrast] if isinstance(margin, str))
        estimates = {"accuracy": statistics.mean(right)}
        rows.append(score_row("cloze", name, estimates, len(right), skipped, contrast=contrast))
    return rows


def _masked(model: LanguageModel, pairs: list[Any], progress: bool) -> list[float | str]:
    margins: list[float | str] = ["the pair does not differ in exactly one token"] * len(pairs)
    asked: dict[tuple[int, ...], list[tuple[int, int]]] = {}
    for k, (good, bad) in enumerate(pairs):
        places = [at for at, (a, b) in enumerate(zip(good, bad, strict=False)) if a != b]
        if len(good) == len(bad) and len(places) == 1:
            (at,) = places
            if model.tokenizer.unk_token_id in (good[at], bad[at]):
                margins[k] = "a word of the contrast is not in the vocabulary"
            else:
                ids = (*good[:at], model.tokenizer.mask_token_id, *good[at + 1 :])
                asked.setdefault(ids, []).append((k, at))
    for ids, logits in model.run(list(asked), progress):
        for k, at in asked[ids]:
            margins[k] = float(logits[at, pairs[k][0][at]] - logits[at, pairs[k][1][at]])
    return margins


def _causal(model: LanguageModel, pairs: list[Any], progress: bool) -> list[float | str]:
    logprobs = {}
    for ids, logits in model.run([ids for pair in pairs for ids in pair], progress):
        each = logits[: len(ids) - 1].float().log_softmax(-1)
        logprobs[ids] = float(each[range(len(each)), list(ids[1:])].sum())
    return [
        "the pair has the same tokens" if a == b else logprobs[a] - logprobs[b] for a, b in pairs
    ]
