"""Generate a model's own output by greedy decoding."""

from collections.abc import Sequence

import torch

from ...errors import AltiError
from ...text import targets
from ...text.positions import ModelInputs, Padded, Row
from ...text.targets import Target
from ..adapters import Host


def generate(host: Host, rows: Sequence[Row], limit: int, language: str | None) -> list[Target]:
    """Return each row's greedy output, up to and including its end token."""
    if host.kind == "decoder":
        # One at a time: not every host gets positions right under left padding.
        return [Target(_greedy(host, [row], [row], limit)[0]) for row in rows]
    opening = targets.opening(host.vocabulary, language)
    start, *forced = opening
    outputs = []
    for ids in _greedy(host, rows, [Row(opening)] * len(rows), limit):
        n_forced = len(forced) or targets.count_forced(host.vocabulary, ids)
        outputs.append(Target(forced + ids, start, n_forced))
    return outputs


@torch.no_grad()
def _greedy(host: Host, sources: Sequence[Row], prompts: list[Row], limit: int) -> list[list[int]]:
    """Return at most `limit` new token ids for each prompt. `sources` go to the encoder."""
    model_inputs: ModelInputs = {"encoder": Padded.of(sources), "decoder": Padded.of(prompts)}
    prompt_length = len(prompts[0].ids)
    if host.n_ctx is not None:
        if prompt_length >= host.n_ctx:
            raise AltiError(
                f"The prompt fills the model's context of {host.n_ctx} tokens, so nothing can be "
                "generated. Shorten it."
            )
        limit = min(limit, host.n_ctx - prompt_length)
    ends = _end_tokens(host)

    sequences = None
    with host.running():
        if not host.hooks:
            sequences = host.generate(model_inputs, limit, ends)
    if sequences is None:
        # Whole passes, so that the user's hooks meet the shapes of the run that is explained.
        sequences = model_inputs["decoder"].ids
        for _ in range(limit):
            rows = [
                Row(ids, hidden=prompts[0].hidden, sight=prompts[0].sight)
                for ids in sequences.tolist()
            ]
            with host.running():
                logits = host.forward(model_inputs | {"decoder": Padded.of(rows)})
            assert logits is not None
            last = logits[:, -1:].cpu().clone()
            last[..., host.vocabulary.conventions.never_chosen] = -torch.inf
            sequences = torch.cat([sequences, last.argmax(-1)], 1)
            if (
                torch.isin(sequences[:, prompt_length:], torch.tensor(ends, device="cpu"))
                .any(1)
                .all()
            ):
                break

    return [_cut_after_end(ids, ends) for ids in sequences[:, prompt_length:].tolist()]


def _end_tokens(host: Host) -> list[int]:
    """Return the ids of the tokens that end a generation."""
    config = getattr(host.inner or host.model, "generation_config", None)
    ends = getattr(config, "eos_token_id", None)
    if ends is None:
        ends = host.vocabulary.special_id("eos")
    if ends is None:
        return []
    if isinstance(ends, int):
        return [ends]
    return list(ends)


def _cut_after_end(ids: list[int], ends: list[int]) -> list[int]:
    for position, token in enumerate(ids):
        if token in ends:
            return ids[: position + 1]
    return ids
