"""Run the trials of a citation: delete some tokens, or hide them, and score the answer again."""

from collections.abc import Collection, Sequence
from dataclasses import replace

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import pad

from ...equations.trials import unseen_by_last
from ...errors import AltiError, advice, is_out_of_memory
from ...host.interventions import outputs, source_ablation
from ...host.interventions.source_ablation import CachedPass, Logprobs, Trial
from ...request.request import Example, Request
from ...trace.readout import token_logprobs
from .cases import CitationCase

# The log-probability that each token of the answer loses in each trial.
Lost = Float[Tensor, "trial target"]
Positions = tuple[int, ...]  # They count through the prompt, and on through the answer.

_WHOLE_PROMPT = 256  # In a prompt of up to this many tokens, every trial deletes.
_LAST_TOKENS = 24  # In a longer prompt, a source can be hidden from this many tokens instead.


class TrialRunner:
    """Runs trials on the first pass's cache, or else as whole passes."""

    def __init__(
        self, request: Request, case: CitationCase, logprob: Logprobs, cached: CachedPass | None
    ) -> None:
        self.request = request
        self.case = case
        self.logprob = logprob
        self.cached = cached
        # What the answer loses without each set of positions that has been deleted.
        self.deleted: dict[Positions, Logprobs] = {(): torch.zeros_like(logprob)}
        self.tokens_run = 0
        self._require_steady_hooks()

    @property
    def hiding_is_cheaper(self) -> bool:
        return self.cached is not None and len(self.case.prompt.ids) > _WHOLE_PROMPT

    def cost(self, positions: Positions) -> int:
        """Return how many tokens must run again to delete these positions."""
        if positions in self.deleted:
            return 0
        return len(self._deletion(positions).unseen)

    def lost(self, deleted: Sequence[Positions], hidden: Sequence[Positions] = ()) -> Lost:
        """Return what the answer loses in the trials that delete, and then in those that hide.

        An image's tokens cannot be deleted, so a trial that has some hides its positions from
        all later tokens instead.
        """
        new = [positions for positions in dict.fromkeys(deleted) if positions not in self.deleted]
        trials = [*map(self._deletion, new), *map(self._hiding, hidden)]
        self.tokens_run += sum(len(trial.unseen) for trial in trials)
        remaining = self._run(trials)
        for positions, logprob in zip(new, remaining[: len(new)], strict=True):
            scored = self._kept(positions)
            self.deleted[positions] = torch.zeros_like(self.logprob)
            self.deleted[positions][scored] = self.logprob[scored] - logprob
        by_hiding = [self.logprob - logprob for logprob in remaining[len(new) :]]
        return torch.stack([*(self.deleted[positions] for positions in deleted), *by_hiding])

    def _kept(self, positions: Collection[int]) -> list[int]:
        """Return the indices of the answer's tokens that come after a deletion, and outlast it."""
        start, first, gone = len(self.case.prompt.ids), min(positions), set(positions)
        indices = range(len(self.case.answer))
        return [k for k in indices if start + k > first and start + k not in gone]

    def _deletion(self, positions: Positions) -> Trial:
        """Return the trial that deletes these positions, from the first one that it changes."""
        prompt, gone = self.case.prompt, set(positions)
        whole = prompt.followed_by(self.case.answer)
        if prompt.sight and any(whole.ids[k] == prompt.sight.token_id for k in gone):
            return self._hiding(positions, len(prompt.ids))
        shorter = whole.without(gone)
        ids = shorter.ids
        if gone.issuperset(range(len(prompt.ids))):  # The answer has to follow something.
            first_id = self.request.vocabulary.first_id
            ids.insert(0, prompt.ids[0] if first_id is None else first_id)
        targets = [self.case.answer[k] for k in self._kept(gone)]
        start = min(min(gone), len(ids) - 1 - len(targets))
        return Trial.from_position(replace(shorter, ids=ids[:-1]), targets, start)

    def _hiding(self, positions: Positions, n_last: int = _LAST_TOKENS) -> Trial:
        """Return the trial that hides positions from the answer and the prompt's last tokens.

        Those tokens are the question, which reads the sources before the answer does.
        """
        row, answer = self.case.row, self.case.answer
        n_changed = len(self.case.prompt.ids) - min(positions, default=0)
        last = min(n_last, n_changed) + len(answer) - 1
        hidden = torch.zeros(1, len(row.ids), dtype=torch.bool, device="cpu")
        hidden[0, list(positions)] = True
        return Trial(row, answer, unseen_by_last(hidden, last)[0])

    @torch.no_grad()
    def _run(self, trials: list[Trial]) -> list[Logprobs]:
        """Return the log-probabilities of each trial's targets."""
        found = {k: self.logprob[:0] for k, trial in enumerate(trials) if not trial.targets}
        # With little of the cache left to reuse, a plain pass is quicker, since it needs no mask.
        on_cache = [
            k
            for k, trial in enumerate(trials)
            if k not in found and not (self.hiding_is_cheaper and _is_nearly_whole(trial))
        ]
        if self.cached and on_cache:
            logprobs = self.cached.run([trials[k] for k in on_cache])
            if logprobs is None:
                self.cached = None
            else:
                found |= dict(zip(on_cache, logprobs, strict=True))
        rest = [k for k in range(len(trials)) if k not in found]
        for run_whole, hides in ((self._whole_hiding, True), (self._whole_deleting, False)):
            chosen = [k for k in rest if bool(trials[k].unseen[-1].any()) == hides]
            if chosen:
                by_index = run_whole([trials[k] for k in chosen])
                found |= {chosen[j]: logprob for j, logprob in by_index.items()}
        return [found[k] for k in range(len(trials))]

    def _whole_hiding(self, trials: list[Trial]) -> dict[int, Logprobs]:
        """Run trials that hide as whole passes, and return their results by index."""
        found: dict[int, Logprobs] = {}
        for group, model_inputs in self.request.trials(_examples(trials), "hiding"):
            unseen = torch.stack([pad(trials[k].unseen, (0, 0, trials[k].start, 0)) for k in group])
            logprobs = source_ablation.with_full_passes(
                self.request.host, model_inputs, unseen, self.case.answer
            )
            found |= dict(zip(group, logprobs.cpu(), strict=True))
        return found

    def _whole_deleting(self, trials: list[Trial]) -> dict[int, Logprobs]:
        """Run trials that delete as whole passes, and return their results by index."""
        host = self.request.host
        found: dict[int, Logprobs] = {}
        for group, model_inputs in self.request.trials(_examples(trials), "deleting"):
            read = [range(-len(trials[k].targets), 0) for k in group]
            try:
                logits = outputs.activation(host, model_inputs, read)
            except (RuntimeError, IndexError) as error:
                if not host.hooks or is_out_of_memory(error):
                    raise
                method = advice('method="removal-direct"', "--method removal-direct")
                raise AltiError(
                    f"Deleting a source shortens the input, and your hooks fail on it ({error}). "
                    f"Let them take any length, or use {method}."
                ) from error
            for k, of_row in zip(group, logits, strict=True):
                targets = trials[k].targets
                found[k] = token_logprobs(of_row[: len(targets)], targets).cpu()
        return found

    def _require_steady_hooks(self) -> None:
        """Refuse hooks under which two passes differ, since trials would measure that."""
        host = self.request.host
        is_half_precision = host.weight.element_size() <= 2
        allowed = 0.5 if is_half_precision else 1e-3
        if host.hooks and (logprobs(self.request, self.case) - self.logprob).abs().max() > allowed:
            raise AltiError(
                "Under your hooks, two passes over the same input differ, and a source's score "
                "would hold that difference. Draw any noise once, outside the hook."
            )


@torch.no_grad()
def logprobs(request: Request, case: CitationCase) -> Logprobs:
    """Return the log-probability of each token of the answer, from a plain forward pass."""
    return outputs.logprobs(request.host, case.model_inputs, case.answer)[0].cpu()


def _is_nearly_whole(trial: Trial) -> bool:
    return trial.start < len(trial.row.ids) / 8


def _examples(trials: list[Trial]) -> list[Example]:
    return [{"decoder": trial.row} for trial in trials]
