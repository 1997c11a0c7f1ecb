"""Load and run an embedding model as sentence-transformers does.

That library tokenises the text and runs every module after the pooling. We only need to know which
positions are pooled, to split the embedding among them.
"""

from __future__ import annotations

import importlib.util
import json
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from ...errors import AltiError
from ...text.positions import Row
from ...text.tokens import USER
from ..structure import remembered
from ..structure.tasks import EMBEDDING
from ..structure.wiring import HeadWiring, Pooling
from .common import loading

if TYPE_CHECKING:
    from sentence_transformers import SentenceTransformer
    from transformers import PreTrainedModel

_POOLINGS: dict[str, Pooling] = {"cls": "first", "mean": "mean", "lasttoken": "last"}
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

    def row(self, text: object) -> Row:
        """Tokenise a text as the embedder does, and refuse one that it would truncate."""
        limit = self.embedder.max_seq_length
        features = self._features(text)
        ids = features["input_ids"][0].tolist()
        if limit and len(ids) >= limit:
            uncut = self._features(text, processing_kwargs={"text": {"truncation": False}})
            count = uncut["input_ids"].shape[1]
            if count > len(ids):
                raise AltiError(
                    f"The text has {count} tokens, and this embedder reads only the first "
                    f"{limit}. Shorten it."
                )
        prompt_length = features.get("prompt_length", 0)
        return Row(ids, authors=("",) * prompt_length + (USER,) * (len(ids) - prompt_length))

    def _features(self, text: object, **options: object) -> Any:
        return self.embedder.preprocess([text], prompt=self.prompt or None, **options)

    def finished(
        self, pooled: Float[Tensor, "*any d_model"], keeps_length: bool = False
    ) -> Float[Tensor, "*any width"]:
        """Apply the modules after the pooling, and return what `encode` would return.

        `keeps_length` leaves out a final scaling to length 1.
        """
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


def recipe_of(model: PreTrainedModel, revision: str | None = None) -> EmbeddingRecipe | None:
    """Return the recipe of a model without a head, found by its name. None if it is no embedder."""
    name = model.config.name_or_path
    recipes = remembered.about(model).recipes
    if name not in recipes:
        if model is model.base_model and is_embedder(name, revision):
            recipes[name] = _without_weights(name, revision)
        else:
            recipes[name] = None
    return recipes[name]


def _without_weights(name: str, revision: str | None) -> EmbeddingRecipe:
    embedder = load(name, torch.device("cpu"), revision)
    embedder[0].auto_model.to("meta")  # The user's model is the one that runs.
    return EmbeddingRecipe(embedder)


def load(name: str, device: torch.device, revision: str | None = None) -> SentenceTransformer:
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
    """Refuse an embedder in which a module after the transformer has only pickled weights."""
    from transformers.utils import cached_file, has_file

    if not is_embedder(name, revision):
        raise AltiError(f"{name} is no sentence-transformers model: it has no modules.json.")
    modules = Path(cached_file(name, "modules.json", revision=revision)).read_text("utf-8")
    for module in json.loads(modules)[1:]:
        if module["type"].endswith(("Pooling", "Normalize")):  # They have no weights.
            continue
        safe, pickled = (f"{module['path']}/{file}" for file in _WEIGHT_FILES)
        if has_file(name, safe, revision=revision):
            continue
        if has_file(name, pickled, revision=revision):
            raise AltiError(
                f"{name} keeps {module['path']} only as a pickle, which can run code, so it is "
                "not read. If you trust it, load the SentenceTransformer yourself and pass that."
            )


def pooled(
    head: HeadWiring,
    states: Float[Tensor, "batch dest d_model"],
    mask: Int[Tensor, "batch dest"] | None,
) -> Float[Tensor, "batch width"]:
    """Return the embeddings of a batch, from its last hidden states."""
    states = states.float()
    weights = torch.ones_like(states[..., 0]) if mask is None else mask.to(states)
    tokens_so_far = weights.cumsum(1)
    if head.pooling == "first":
        weights = weights * (tokens_so_far == 1)
    elif head.pooling == "last":
        weights = weights * (tokens_so_far == tokens_so_far[:, -1:])
    return head.tail((states * weights[..., None]).sum(1) / weights.sum(1, keepdim=True))


class Embedder:
    """A function from texts to their embeddings, as unit vectors on the CPU."""

    def __init__(self, name: str, device: torch.device) -> None:
        self.model = load(name, device)

    def __call__(self, texts: Sequence[str]) -> Float[Tensor, "batch width"]:
        return self.model.encode(
            list(texts), show_progress_bar=False, convert_to_tensor=True, normalize_embeddings=True
        ).cpu()
