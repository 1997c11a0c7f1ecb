"""An embedder, as sentence-transformers runs it.

That library tokenises the text and runs every module after the pooling. We only need to know which
positions are pooled, to split the vector among them.
"""

import importlib.util
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from ...errors import AltiError
from ...text.positions import Row
from ...text.tokens import USER
from ..structure import remembered
from ..structure.tasks import EMBEDDING
from ..structure.wiring import HeadWiring
from .common import loading

_POOLINGS: dict[str, Any] = {"cls": "first", "mean": "mean", "lasttoken": "last"}
_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")


class EmbeddingRecipe:
    """What a `SentenceTransformer` does before and after its transformer."""

    def __init__(self, embedder: Any) -> None:
        kinds = [type(module).__name__ for module in embedder]
        mode = embedder[1].pooling_mode if kinds[:2] == ["Transformer", "Pooling"] else None
        self.prompt = embedder.prompts.get(embedder.default_prompt_name) or ""
        if mode not in _POOLINGS or (self.prompt and not embedder[1].include_prompt):
            raise AltiError(
                f"This embedder ({', '.join(kinds)}) pools in a way that cannot be split among "
                "its tokens. Use one that takes the mean of all, the first or the last."
            )
        self.embedder = embedder
        self.head = HeadWiring("", task=EMBEDDING, pooling=_POOLINGS[mode], tail=self.finished)

    def row(self, given: Any) -> Row:
        """Tokenise a text as the embedder does, and refuse one that it would cut."""
        limit = self.embedder.max_seq_length
        features = self._features(given)
        ids = features["input_ids"][0].tolist()
        if limit and len(ids) >= limit:
            uncut = {"processing_kwargs": {"text": {"truncation": False}}}
            if (count := self._features(given, **uncut)["input_ids"].shape[1]) > len(ids):
                raise AltiError(
                    f"The text has {count} tokens, and this embedder reads only the first "
                    f"{limit}. Shorten it."
                )
        prompted = features.get("prompt_length", 0)
        return Row(ids, authors=("",) * prompted + (USER,) * (len(ids) - prompted))

    def _features(self, given: Any, **options: Any) -> Any:
        return self.embedder.preprocess([given], prompt=self.prompt or None, **options)

    def finished(
        self, pooled: Float[Tensor, "*any d_model"], keeps_length: bool = False
    ) -> Float[Tensor, "*any width"]:
        """Take pooled vectors through the remaining modules, to what `encode` returns."""
        vectors, modules = pooled.flatten(0, -2), list(self.embedder)[2:]
        if keeps_length and modules and type(modules[-1]).__name__ == "Normalize":
            modules.pop()
        for module in modules:
            if module.training and type(module).__name__ == "Dropout":
                continue  # `encode` would switch it off.
            like = next(module.parameters(), vectors)
            vectors = module({"sentence_embedding": vectors.to(like)})["sentence_embedding"]
        vectors = vectors[:, : self.embedder.truncate_dim].to(pooled)
        return vectors.unflatten(0, pooled.shape[:-1])


def is_embedder(name: str, revision: str | None = None) -> bool:
    """Tell whether a checkpoint has the list of modules that sentence-transformers saves."""
    from transformers.utils import cached_file

    try:
        return bool(name and cached_file(name, "modules.json", revision=revision))
    except (OSError, ValueError):
        return False


def recipe_of(model: Any, revision: str | None = None) -> EmbeddingRecipe | None:
    """Find a bare model's recipe by its name, and remember it. None if it is no embedder."""
    name, known = model.config.name_or_path, remembered.about(model).recipes
    if name not in known:
        is_one = model is model.base_model and is_embedder(name, revision)
        known[name] = _without_weights(name, revision) if is_one else None
    return known[name]


def _without_weights(name: str, revision: str | None) -> EmbeddingRecipe:
    embedder = load(name, torch.device("cpu"), revision)
    embedder[0].auto_model.to("meta")  # The user's model is the one that runs.
    return EmbeddingRecipe(embedder)


def load(name: str, device: torch.device, revision: str | None = None) -> Any:
    """Load a `SentenceTransformer`, from safetensors alone."""
    if importlib.util.find_spec("sentence_transformers") is None:
        raise AltiError(
            f"{name} is an embedder, whose prompt and pooling sentence-transformers applies. "
            "Install that with: pip install 'alti-lens[embed]'"
        )
    with loading(name, progress=False):
        from sentence_transformers import SentenceTransformer

        _refuse_pickles(name, revision)
        options = {"use_safetensors": True, "dtype": torch.float32}
        embedder = SentenceTransformer(
            name, device=str(device), revision=revision, model_kwargs=options
        )
    return embedder.eval()


def _refuse_pickles(name: str, revision: str | None) -> None:
    from transformers.utils import cached_file, has_file

    if not is_embedder(name, revision):
        raise AltiError(f"{name} is no sentence-transformers model: it has no modules.json.")
    modules = Path(cached_file(name, "modules.json", revision=revision)).read_text("utf-8")
    for module in json.loads(modules)[1:]:
        if module["type"].endswith(("Pooling", "Normalize")):  # They have no weights.
            continue
        safe, pickled = (f"{module['path']}/{file}" for file in _WEIGHT_FILES)
        if not has_file(name, safe, revision=revision) and has_file(
            name, pickled, revision=revision
        ):
            raise AltiError(
                f"{name} keeps {module['path']} only as a pickle, which can run code, so it is "
                "not read. If you trust it, load the SentenceTransformer yourself and pass that."
            )


def pooled(
    head: HeadWiring,
    states: Float[Tensor, "batch dest d_model"],
    mask: Int[Tensor, "batch dest"] | None,
) -> Float[Tensor, "batch width"]:
    """Give the embeddings of a batch, from its last states."""
    states = states.float()
    weights = torch.ones_like(states[..., 0]) if mask is None else mask.to(states)
    if head.pooling != "mean":
        counts = weights.cumsum(1)
        weights = weights * (counts == (1 if head.pooling == "first" else counts[:, -1:]))
    return head.tail((states * weights[..., None]).sum(1) / weights.sum(1, keepdim=True))


class Embedder:
    """Gives unit vectors for texts."""

    def __init__(self, name: str, device: torch.device) -> None:
        self.model = load(name, device)

    def __call__(self, texts: Sequence[str]) -> Float[Tensor, "batch width"]:
        options = {"convert_to_tensor": True, "normalize_embeddings": True}
        return self.model.encode(list(texts), show_progress_bar=False, **options).cpu()
