"""What a model is made to say, or says by itself, and the decoder input that goes with it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ..errors import AltiError
from ..host.adapters.base import Host, version
from . import inputs
from .inputs import Row
from .vocabulary import Vocabulary


@dataclass(frozen=True)
class Target:
    ids: list[int]
    # An encoder-decoder's first decoder input.
    start: int | None = None
    # How many of the first ids the model had no choice in: a language tag, or BART's <s>.
    forced: int = 0

    @property
    def decoder_input(self) -> list[int]:
        return self.ids[:-1] if self.start is None else [self.start, *self.ids[:-1]]


def given(vocabulary: Vocabulary, item: Any, language: str | None, name: str) -> Target:
    host = vocabulary.host
    if inputs.is_ids(item):
        ids = [inputs.plain(id) for id in item]
    elif not isinstance(item, str):
        raise AltiError(f"{name} must be text or token ids, not {type(item).__name__}.")
    elif host.kind == "decoder":
        inputs.check_text(item, name)
        ids = vocabulary.continuation(item)
    else:
        inputs.check_text(item.strip(), name)
        ids = vocabulary.translation(item, language)
    inputs.check(host, ids, name)
    if host.kind == "decoder":
        return Target(ids)
    # mBART starts from its labels' last token: the end of sentence, or the language tag.
    wraps = host.family == "mbart" and (ids[-1] in vocabulary.special_ids or _start(host) is None)
    return Target(ids, ids[-1] if wraps else _start(host), _count_forced(vocabulary, ids))


def opening(vocabulary: Vocabulary, language: str | None) -> list[int]:
    """An encoder-decoder's decoder input before it has chosen anything."""
    host = vocabulary.host
    start = _start(host)
    forced = getattr(getattr(host.inner, "generation_config", None), "forced_bos_token_id", None)
    if language is not None or forced is None:
        forced = vocabulary.language_id(language)
        if forced is not None and vocabulary.translation("a", language)[-1] == forced:
            return [forced]  # The first mBART puts the tag last, and so starts from it.
    if start is None:
        raise AltiError(
            "The model's config has no decoder_start_token_id. Set it, or give a target."
        )
    return [start] if forced is None else [start, forced]


def with_prefix(vocabulary: Vocabulary, prefix: Any, language: str | None, name: str) -> list[int]:
    """An encoder-decoder's decoder input once it has said `prefix`."""
    if prefix is None or prefix in ("", []):
        return opening(vocabulary, language)
    target = given(vocabulary, prefix, language, name)
    ids, eos = target.ids, vocabulary.special_id("eos")
    if isinstance(prefix, str) and eos in ids:
        ids = ids[: len(ids) - 1 - ids[::-1].index(eos)]
    assert target.start is not None
    inputs.check(vocabulary.host, [target.start, *ids], name)
    return [target.start, *ids]


def generate(
    vocabulary: Vocabulary, rows: Sequence[Row], max_new_tokens: int, language: str | None
) -> list[Target]:
    """The greedy output for each row, up to and with its end token, as ids."""
    host = vocabulary.host
    if host.kind == "decoder":
        # One at a time: not every host gets positions right under left padding.
        return [Target(_greedy(vocabulary, [row], [], max_new_tokens)[0]) for row in rows]
    start, *forced = opening(vocabulary, language)
    outputs = _greedy(vocabulary, rows, [start, *forced], max_new_tokens)
    return [
        Target(forced + ids, start, len(forced) or _count_forced(vocabulary, ids))
        for ids in outputs
    ]


def _greedy(
    vocabulary: Vocabulary, rows: Sequence[Row], opening: list[int], limit: int
) -> list[list[int]]:
    host = vocabulary.host
    source = inputs.pad(rows)
    so_far = torch.tensor([opening] * len(rows)) if opening else source.ids
    known = so_far.shape[1]
    if host.n_ctx is not None:
        if known >= host.n_ctx:
            raise AltiError(
                f"The prompt fills the model's context of {host.n_ctx} tokens, so nothing can be "
                "generated. Shorten it."
            )
        limit = min(limit, host.n_ctx - known)
    ends = getattr(getattr(host.inner, "generation_config", None), "eos_token_id", None)
    ends = vocabulary.special_id("eos") if ends is None else ends
    ends = [] if ends is None else [ends] if isinstance(ends, int) else list(ends)

    with torch.no_grad():
        if host.inner is not None and not host.hooks:
            start: dict[str, Any] = {"decoder_input_ids": so_far.to(host.device)} if opening else {}
            if host.flavour == "bridge" and version("transformer-lens") < (4, 0):
                start["use_cache"] = False  # With Hugging Face's cache, it gives other tokens.
            so_far = host.inner.generate(
                source.ids.to(host.device),
                attention_mask=source.mask.long().to(host.device),
                **start,
                **_GREEDY,
                max_new_tokens=limit,
                eos_token_id=ends or None,
                pad_token_id=ends[0] if ends else 0,
            )
        elif host.kind == "decoder" and vocabulary.optional and not (host.hooks or rows[0].hidden):
            stop = {"eos_token_id": ends} if ends else {"stop_at_eos": False}
            so_far = host.model.generate(
                so_far.to(host.device), limit, do_sample=False, verbose=False, **stop
            )
        else:
            # Whole passes, so that the user's hooks meet the shapes of the run that is explained.
            hidden = frozenset() if opening else rows[0].hidden
            for _ in range(limit):
                decoder = inputs.pad([Row(ids, hidden=hidden) for ids in so_far.tolist()])
                logits = host.forward({"encoder": source, "decoder": decoder})
                assert logits is not None
                so_far = torch.cat([so_far, logits[:, -1:].argmax(-1).cpu()], 1)
                if torch.isin(so_far[:, known:], torch.tensor(ends)).any(1).all():
                    break

    outputs = so_far[:, known:].tolist()
    stops = [next((k + 1 for k, id in enumerate(ids) if id in ends), None) for ids in outputs]
    return [ids[:stop] for ids, stop in zip(outputs, stops, strict=True)]


# A checkpoint's generation config may ask for beams, samples and penalties. None is greedy.
_GREEDY = {
    "do_sample": False,
    "num_beams": 1,
    "num_return_sequences": 1,
    "repetition_penalty": 1.0,
    "no_repeat_ngram_size": 0,
    "min_length": 0,
    "max_length": None,
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "output_attentions": False,
    "return_dict_in_generate": False,
}


def _start(host: Host) -> int | None:
    if host.flavour == "hooked":
        return int(host.setting("decoder_start_token_id", 0))
    found = getattr(host.inner.generation_config, "decoder_start_token_id", None)
    found = host.setting("decoder_start_token_id", found)
    if found is None and host.family != "mbart":
        raise AltiError("The model's config has no decoder_start_token_id. Set it.")
    return found


def _count_forced(vocabulary: Vocabulary, ids: list[int]) -> int:
    tokenizer = vocabulary.optional
    config = getattr(vocabulary.host.inner, "generation_config", None)
    tags = {getattr(config, "forced_bos_token_id", None)}
    if hasattr(tokenizer, "tgt_lang"):
        tags |= vocabulary.special_ids - {tokenizer.eos_token_id, tokenizer.unk_token_id}
    elif vocabulary.host.family == "bart":
        tags.add(vocabulary.special_id("bos"))
    return int(ids[0] in tags and len(ids) > 1)
