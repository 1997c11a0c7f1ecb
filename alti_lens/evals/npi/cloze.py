"""The cloze method of Warstadt et al. (2019): does the model prefer the acceptable sentence?

1. Take minimal pairs of an acceptable and an unacceptable sentence.
2. For a masked model, mask the one token in which they differ, and compare the two tokens' logits.
   For a causal model, compare the log-probabilities of the whole sentences.
3. Report how often the acceptable one wins, for each environment and contrast.
"""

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
from ..scoreboard import ScoreRow, score_row
from .grammar import CONTRASTS, MinimalPair

_BATCH_TOKENS = 1024
_Ids = tuple[int, ...]
# By how much the model prefers a pair's acceptable sentence, or the reason why the pair is skipped.
_Margin = float | str


@dataclass(frozen=True)
class LanguageModel:
    """A masked or a causal language model, as a function from padded token ids to logits."""

    name: str
    tokenizer: Any  # a Hugging Face tokenizer
    masked: bool
    logits: Callable[[Padded], Tensor]

    @classmethod
    def of(
        cls, model: object, device: str | torch.device | None = None, revision: str | None = None
    ) -> "LanguageModel":
        """Wrap a loaded model, or load one with its language head from a name or a folder."""
        if isinstance(model, str):
            network, tokenizer, masked = pretrained.load(
                model, head=True, device=device, revision=revision
            )

            def logits(model_inputs: Padded) -> Tensor:
                ids = model_inputs.ids.to(network.device)
                mask = model_inputs.mask.long().to(network.device)
                return network(ids, attention_mask=mask).logits

            return cls(model, tokenizer, masked, logits)
        host = adapt(model)
        if host.kind == "encoder-decoder" or not host.task.has_vocabulary:
            raise AltiError("Cloze needs a masked or a causal language model.")
        tokenizer, stack = host.vocabulary.tokenizer, host.wiring.stacks[0].name

        def host_logits(model_inputs: Padded) -> Tensor:
            output = host.forward({stack: model_inputs})
            assert output is not None  # Nothing stops this pass early.
            return output

        return cls(host.name, tokenizer, host.kind == "encoder", host_logits)

    def ids(self, text: str) -> _Ids:
        """Tokenise a sentence, with a masked model's special tokens or a causal model's BOS."""
        ids = self.tokenizer(text, add_special_tokens=self.masked)["input_ids"]
        if not self.masked:
            # Without a start token, the first word would have no probability.
            for start in (self.tokenizer.bos_token_id, self.tokenizer.eos_token_id):
                if start is not None:
                    return (start, *ids)
        return tuple(ids)

    def run(self, rows: Sequence[_Ids], progress: bool) -> Iterator[tuple[_Ids, Tensor]]:
        """Yield each distinct row with its logits, longest first. The logits may hold padding."""
        pending = sorted(set(rows), key=lambda ids: (len(ids), ids))
        with samples.progress_bar(len(pending), "cloze", progress) as bar:
            while pending:
                batch_size = min(len(pending), 1 + _BATCH_TOKENS // len(pending[-1]))
                group = [pending.pop() for _ in range(batch_size)]
                with torch.no_grad():
                    logits = self.logits(Padded.of([Row(list(ids)) for ids in group]))
                if not logits.isfinite().all():
                    raise AltiError("The model's logits hold NaN or infinity. Use float32.")
                yield from zip(group, logits, strict=True)
                bar.update(len(group))


def cloze(model: LanguageModel, pairs: Sequence[MinimalPair], progress: bool) -> list[ScoreRow]:
    """Return a row with the model's accuracy for each environment and contrast."""
    encoded = [(model.ids(pair.good), model.ids(pair.bad)) for pair in pairs]
    compute_margins = _masked if model.masked else _causal
    cells: dict[tuple[str, str], list[_Margin]] = {}
    for pair, margin in zip(pairs, compute_margins(model, encoded, progress), strict=True):
        cells.setdefault((pair.environment, pair.contrast), []).append(margin)
    rows = []
    for name, contrast in sorted(cells, key=lambda key: (key[0], CONTRASTS.index(key[1]))):
        margins = cells[name, contrast]
        is_right = [margin > 0 for margin in margins if not isinstance(margin, str)]
        skipped = Counter(margin for margin in margins if isinstance(margin, str))
        estimates = {"accuracy": statistics.mean(is_right)}
        rows.append(score_row("cloze", name, estimates, len(is_right), skipped, contrast=contrast))
    return rows


def _masked(model: LanguageModel, pairs: list[tuple[_Ids, _Ids]], progress: bool) -> list[_Margin]:
    """Return for each (good, bad) pair the good token's logit minus the bad one's, at the mask."""
    margins: list[_Margin] = ["the pair does not differ in exactly one token"] * len(pairs)
    # Pairs may share a masked input. Each input lists its pairs' indices and mask positions.
    by_input: dict[_Ids, list[tuple[int, int]]] = {}
    for k, (good, bad) in enumerate(pairs):
        if len(good) != len(bad):
            continue
        differing = [pos for pos in range(len(good)) if good[pos] != bad[pos]]
        if len(differing) != 1:
            continue
        (pos,) = differing
        if model.tokenizer.unk_token_id in (good[pos], bad[pos]):
            margins[k] = "a word of the contrast is not in the vocabulary"
        else:
            ids = (*good[:pos], model.tokenizer.mask_token_id, *good[pos + 1 :])
            by_input.setdefault(ids, []).append((k, pos))
    for ids, logits in model.run(list(by_input), progress):
        for k, pos in by_input[ids]:
            good, bad = pairs[k]
            margins[k] = float(logits[pos, good[pos]] - logits[pos, bad[pos]])
    return margins


def _causal(model: LanguageModel, pairs: list[tuple[_Ids, _Ids]], progress: bool) -> list[_Margin]:
    """Return for each (good, bad) pair the difference of the sentences' log-probabilities."""
    totals = {}
    for ids, logits in model.run([ids for pair in pairs for ids in pair], progress):
        logprobs = logits[: len(ids) - 1].float().log_softmax(-1)
        totals[ids] = float(logprobs[range(len(logprobs)), list(ids[1:])].sum())
    margins: list[_Margin] = []
    for good, bad in pairs:
        if good == bad:
            margins.append("the pair has the same tokens")
        else:
            margins.append(totals[good] - totals[bad])
    return margins
