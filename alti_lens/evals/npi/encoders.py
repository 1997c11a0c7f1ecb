"""One vector for each sentence: an encoder's first token, or a max-pooled bag of words."""

import hashlib
import json
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol

import numpy
import safetensors
import safetensors.numpy
import torch
from torch import Tensor

from ... import files
from ...errors import AltiError, warn
from ...host.structure.weights import digest as weights_digest
from ...tables import lines
from .. import samples
from ..statistics import Array


class Features(Protocol):
    name: str

    def __call__(self, texts: Sequence[str]) -> Array: ...


def digest(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:20]


class Encoder:
    def __init__(
        self, name: str, model: Any, tokenizer: Any, work: Path, progress: bool, half: bool = False
    ) -> None:
        """Load the encoder.

        With `half`, products are made in bfloat16. The weights and their sums stay float32.
        """
        self.name, self.model, self.tokenizer, self.half = name, model, tokenizer, half
        self.work, self.progress = work, progress
        # What the weights are: it names cached features and checkpoints.
        self.identity = digest(name, weights_digest(model), len(tokenizer))
        self.identity = digest(self.identity, "bfloat16") if half else self.identity

    def precision(self) -> torch.autocast:
        return torch.autocast(self.model.device.type, torch.bfloat16, self.half)

    def states(self, *texts: Sequence[Any], **options: Any) -> tuple[Tensor, Any]:
        batch = self.tokenizer(
            *map(list, texts),
            padding=True,
            padding_side="right",
            return_tensors="pt",
            verbose=False,
            **options,
        )
        if (length := batch["input_ids"].shape[1]) > self.tokenizer.model_max_length:
            raise AltiError(
                f"A sentence has {length} tokens, more than {self.name} reads. Remove it."
            )
        given = {name: value.to(self.model.device) for name, value in batch.items()}
        with self.precision():
            return self.model(**given).last_hidden_state.float(), batch

    @torch.no_grad()
    def __call__(self, texts: Sequence[str]) -> Array:
        path = self.work / "features" / f"{digest(self.identity, list(texts))}.safetensors"
        with suppress(OSError, KeyError, safetensors.SafetensorError):
            return safetensors.numpy.load_file(path)["features"]
        distinct, by_text = list(dict.fromkeys(texts)), dict[str, Tensor]()
        encoded = self.tokenizer(distinct, verbose=False)["input_ids"]
        lengths = dict(zip(distinct, map(len, encoded), strict=True))
        # Within one autocast, each weight is cast only once.
        with samples.bar(len(distinct), "encoding", self.progress) as bar, self.precision():
            for group in samples.chunks(sorted(distinct, key=lengths.__getitem__), 64):
                by_text |= dict(zip(group, self.states(group)[0][:, 0].cpu().clone(), strict=True))
                bar.update(len(group))
        features = torch.stack([by_text[text] for text in texts]).numpy()
        make_folder(path.parent)
        files.write(path, safetensors.numpy.save({"features": features}))
        return features


class StaticBag:
    def __init__(self, name: str, model: Any, tokenizer: Any) -> None:
        self.name = f"bag of words, from the static embeddings of {name}"
        self.table, self.tokenizer = model.get_input_embeddings().weight.detach().cpu(), tokenizer

    def __call__(self, texts: Sequence[str]) -> Array:
        rows = self.tokenizer(list(texts), add_special_tokens=False)["input_ids"]
        return torch.stack([self.table[ids or [0]].amax(0) for ids in rows]).numpy()


class GloveBag:
    """Only the words of `texts` are kept, since the whole file can be gigabytes."""

    def __init__(self, path: Path, texts: Iterable[str]) -> None:
        if not path.is_file():
            raise AltiError(f"{path} is not a file. Give GloVe's text file, unpacked.")
        self.name, width = f"bag of words, from {path.name}", 0
        self.vectors: dict[str, Array] = {}
        words = {word for text in texts for word in _words(text)}
        wanted = words | set(map(str.lower, words))
        # A file of gigabytes is streamed, which needs its encoding.
        encoding = "utf-8-sig" if path.stat().st_size > 2**28 else None
        for number, line in enumerate(lines.raw(path, encoding), 1):
            # word2vec's text format starts with its two sizes.
            if not line.strip() or (not width and re.fullmatch(r"\d+ \d+\s*", line)):
                continue
            if width and line.split(None, 1)[0] not in wanted:
                continue
            cells = line.split()
            width = width or len(cells) - 1
            try:
                vector = numpy.array(cells[-width:], numpy.float32)
                if not 0 < width < len(cells) or not numpy.isfinite(vector).all():
                    raise ValueError(line)
            except ValueError:
                raise AltiError(
                    f"{path.name}, line {number} is not a word and {width or 'its'} numbers. "
                    "Mend or remove it."
                ) from None
            self.vectors.setdefault(" ".join(cells[:-width]), vector)  # A few words hold spaces.
        self.blank = numpy.zeros(width, numpy.float32)
        missing = sorted(word for word in words if self._vector(word) is None)
        if len(missing) == len(words):
            raise AltiError(f"{path.name} has none of the sentences' words. Give English vectors.")
        if missing:
            warn(
                f"{path.name} lacks {len(missing)} of {len(words)} words, such as {missing[:3]}. "
                "They are left out."
            )

    def __call__(self, texts: Sequence[str]) -> Array:
        known = (
            [v for word in _words(text) if (v := self._vector(word)) is not None] for text in texts
        )
        return numpy.stack([numpy.max(vectors or [self.blank], 0) for vectors in known])

    def _vector(self, word: str) -> Array | None:
        return self.vectors.get(word, self.vectors.get(word.lower()))


def _words(text: str) -> list[str]:
    return re.findall(r"\w+(?=n't)|n't|'\w+|\w+|[^\w\s]", text)


def make_folder(path: Path) -> None:
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise AltiError(
            f"Could not make {path} ({error.strerror}). Choose another with --work."
        ) from error
