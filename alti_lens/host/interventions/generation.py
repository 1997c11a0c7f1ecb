"""What a model says by itself: its greedy output."""

from collections.abc import Sequence

import torch

from ...errors import AltiError
from ...text import targets
from ...text.positions import ModelInputs, Padded, Row
from ...text.targets import Target
from ..adapters import Host


def generate(host: Host, rows: Sequence[Row], limit: int, language: str | None) -> list[Target]:
    """Give the output for each row, up to and with its end token."""
    if host.kind == "decoder":
        # One at a time: not every host gets positions right under left padding.
        return [Target(_greedy(host, [row], [row], limit)[0]) for row in rows]
    start, *forced = opening = targets.opening(host.vocabulary, language)
    return [
        Target(forced + ids, start, len(forced) or targets.count_forced(host.vocabulary, ids))
        for ids in _greedy(host, rows, [Row(opening)] * len(rows), limit)
    ]


@torch.no_grad()
def _greedy(host: Host, sources: Sequence[Row], prompts: list[Row], limit: int) -> list[list[int]]:
    model_inputs: ModelInputs = {"encoder": Padded.of(sources), "decoder": Padded.of(prompts)}
    known = len(prompts[0].ids)
    if host.n_ctx is not None:
        if known >= host.n_ctx:
            raise AltiError(
                f"The prompt fills the model's context of {host.n_ctx} tokens, so nothing can be "
                "generated. Shorten it."
            )
        limit = min(limit, host.n_ctx - known)
    ends = getattr(
        getattr(host.inner or host.model, "generation_config", None), "eos_token_id", None
    )
    ends = host.vocabulary.special_id("eos") if ends is None else ends
    ends = [] if ends is None else [ends] if isinstance(ends, int) else list(ends)

    with host.running():
        so_far = None if host.hooks else host.generate(model_inputs, limit, ends)
    if so_far is None:
        # Whole passes, so that the user's hooks meet the shapes of the run that is explained.
        so_far = model_inputs["decoder"].ids
        for _ in range(limit):
            rows = [
                Row(ids, hidden=prompts[0].hidden, sight=prompts[0].sight)
                for ids in so_far.tolist()
            ]
            with host.running():
                logits = host.forward(model_inputs | {"decoder": Padded.of(rows)})
            assert logits is not None
            last = logits[:, -1:].cpu().clone()
            last[..., host.vocabulary.conventions.never_chosen] = -torch.inf
            so_far = torch.cat([so_far, last.argmax(-1)], 1)
            if torch.isin(so_far[:, known:], torch.tensor(ends, device="cpu")).any(1).all():
                break

    outputs = so_far[:, known:].tolist()
    stops = [next((k + 1 for k, id in enumerate(ids) if id in ends), None) for ids in outputs]
    return [ids[:stop] for ids, stop in zip(outputs, stops, strict=True)]
