"""A sentence-transformers checkpoint, read from its safetensors alone."""

import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from ...errors import AltiError
from ..structure import remembered
from ..structure.tasks import EMBEDDING
from ..structure.wiring import HeadWiring
from .common import loading, pretrained

_POOLINGS: dict[str, Any] = {
    **dict.fromkeys(("cls", "pooling_mode_cls_token"), "first"),
    **dict.fromkeys(("mean", "pooling_mode_mean_tokens"), "mean"),
    **dict.fromkeys(("lasttoken", "pooling_mode_lasttoken"), "last"),
}


def is_embedder(name: str, revision: str | None = None) -> bool:
    from transformers.utils import cached_file

    try:
        return bool(name and cached_file(name, "modules.json", revision=revision))
    except (OSError, ValueError):
        return False


def head(model: Any, revision: str | None = None) -> HeadWiring | None:
    """Found by the model's name, and kept beside it. None for one that has no known pooling."""
    name, heads = model.config.name_or_path, remembered.about(model).embedder_heads
    if name not in heads:
        heads[name] = None
        if model is model.base_model and is_embedder(name, revision):
            with suppress(AltiError), loading(name, progress=False):
                heads[name] = _read(name, revision)
    return heads[name]


def _read(name: str, revision: str | None) -> HeadWiring:
    from transformers.utils import cached_file

    def file(*parts: str) -> str:
        return cached_file(name, "/".join(parts), revision=revision)

    def settings(*parts: str) -> Any:
        return json.loads(Path(file(*parts)).read_text("utf-8"))

    modes, dense, unknown = [], None, []
    for module in settings("modules.json"):
        kind, path = module["type"].rpartition(".")[2], module["path"]
        config = settings(path, "config.json") if kind in ("Pooling", "Dense") else {}
        if kind == "Pooling":
            modes = [k for k, on in config.items() if "pooling_mode" in k and on is True]
            modes = modes or [config.get("pooling_mode")]
        elif kind == "Dense" and config["activation_function"].endswith("Tanh") and dense is None:
            stored = safetensors.torch.load_file(file(path, "model.safetensors"))
            sizes = stored["linear.weight"].shape[::-1]
            dense = nn.Linear(*sizes, "linear.bias" in stored, device="meta")  # type: ignore[call-arg, misc]
            named = {key.removeprefix("linear."): u.float() for key, u in stored.items()}
            dense.load_state_dict(named, assign=True)
        elif kind not in ("Transformer", "Normalize"):
            unknown.append(kind)
    if unknown or len(modes) != 1 or str(modes[0]) not in _POOLINGS:
        raise AltiError(
            f"The embedder {name} has a step that is not supported ({unknown or modes}). Use "
            "one with mean or [CLS] pooling, such as sentence-transformers/LaBSE."
        )
    return HeadWiring("", dense, "tanh", task=EMBEDDING, pooling=_POOLINGS[modes[0]])


def pooled(
    head: HeadWiring,
    states: Float[Tensor, "batch dest d_model"],
    mask: Int[Tensor, "batch dest"] | None,
) -> Float[Tensor, "batch d_model"]:
    """Before it is scaled to unit length."""
    states = states.float()
    weights = torch.ones_like(states[..., 0]) if mask is None else mask.to(states)
    if head.pooling != "mean":
        counts = weights.cumsum(1)
        weights = weights * (counts == (1 if head.pooling == "first" else counts[:, -1:]))
    vectors = (states * weights[..., None]).sum(1) / weights.sum(1, keepdim=True)
    return vectors if head.dense is None else head.dense.to(vectors.device)(vectors).tanh()


class Embedder:
    def __init__(self, name: str, device: torch.device, progress: bool = True) -> None:
        from transformers import AutoModel, AutoTokenizer

        with loading(name, progress):
            self.head = _read(name, None)
            self.tokenizer = AutoTokenizer.from_pretrained(name)
            self.model = pretrained(AutoModel, name).to(device)

    @torch.no_grad()
    def __call__(self, texts: Sequence[str]) -> Float[Tensor, "batch d_model"]:
        """Unit vectors. As in sentence-transformers, text beyond the context is cut."""
        order = sorted(range(len(texts)), key=lambda k: len(texts[k]))
        vectors = []
        for start in range(0, len(order), 32):
            chosen = [texts[k] for k in order[start : start + 32]]
            batch = self.tokenizer(chosen, padding=True, truncation=True, return_tensors="pt")
            states = self.model(**batch.to(self.model.device)).last_hidden_state
            vectors.append(pooled(self.head, states, batch["attention_mask"]).cpu())
        return nn.functional.normalize(torch.cat(vectors)[torch.tensor(order).argsort()], dim=-1)
