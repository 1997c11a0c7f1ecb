"""A sentence-transformers checkpoint, read from its safetensors alone."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from jaxtyping import Float
from torch import Tensor

from ..errors import AltiError
from .load import loading, pretrained


class Embedder:
    def __init__(self, name: str, device: torch.device, progress: bool = True) -> None:
        from transformers import AutoModel, AutoTokenizer
        from transformers.utils import cached_file

        def settings(*parts: str) -> Any:
            return json.loads(Path(cached_file(name, "/".join(parts))).read_text())

        self.dense: list[dict[str, Tensor]] = []
        modes, unknown = [], []
        with loading(name, progress):
            for module in settings("modules.json"):
                kind, path = module["type"].rpartition(".")[2], module["path"]
                config = settings(path, "config.json") if kind in ("Pooling", "Dense") else {}
                if kind == "Pooling":
                    modes = [k for k, on in config.items() if "pooling_mode" in k and on is True]
                    modes = modes or [config.get("pooling_mode")]
                elif kind == "Dense" and config["activation_function"].endswith("Tanh"):
                    file = cached_file(name, f"{path}/model.safetensors")
                    self.dense.append(safetensors.torch.load_file(file))
                elif kind not in ("Transformer", "Normalize"):
                    unknown.append(kind)
            self.tokenizer = AutoTokenizer.from_pretrained(name)
            self.model = pretrained(AutoModel, name).to(device)
        self.first = modes in (["pooling_mode_cls_token"], ["cls"])
        if unknown or not (self.first or modes in (["pooling_mode_mean_tokens"], ["mean"])):
            raise AltiError(
                f"The embedder {name} has a step that is not supported ({unknown or modes}). Use "
                "one with mean or [CLS] pooling, such as sentence-transformers/LaBSE."
            )

    @torch.no_grad()
    def __call__(self, texts: Sequence[str]) -> Float[Tensor, "batch d_model"]:
        """Unit vectors. As in sentence-transformers, text beyond the context is cut."""
        order = sorted(range(len(texts)), key=lambda k: len(texts[k]))
        pooled = []
        for start in range(0, len(order), 32):
            chosen = [texts[k] for k in order[start : start + 32]]
            batch = self.tokenizer(chosen, padding=True, truncation=True, return_tensors="pt")
            states = self.model(**batch.to(self.model.device)).last_hidden_state.float()
            mask = batch["attention_mask"][..., None]
            pooled.append(
                (states[:, 0] if self.first else (states * mask).sum(1) / mask.sum(1)).cpu()
            )
        vectors = torch.cat(pooled)[torch.tensor(order).argsort()]
        for layer in self.dense:
            vectors = torch.tanh(vectors @ layer["linear.weight"].T + layer.get("linear.bias", 0))
        return torch.nn.functional.normalize(vectors, dim=-1)
