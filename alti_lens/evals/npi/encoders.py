"""Turn each sentence into a vector: an encoder's first token, or a max-pooled bag of words."""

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
    """A function from sentences to a [sentence, feature] array, with a name for the table."""

    name: str

    def __call__(self, texts: Sequence[str]) -> Array: ...


def digest(*parts: object) -> str:
    """Return a short hash of some JSON values, for use as a file's name."""
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:20]


class Encoder:
    """The last hidden state of an encoder's first token, cached on disk in the folder `work`.

    `model` and `tokenizer` are Hugging Face objects. With `half`, matrix products run in bfloat16
    under autocast, and the weights stay in float32.
    """

    def __init__(
        self,
        name: str,
        model: Any,
        tokenizer: Any,
        work: Path,
        progress: bool,
        half: bool = False,
    ) -> None:
        self.name, self.model, self.tokenizer, self.half = name, model, tokenizer, half
        self.work, self.progress = work, progress
        # A hash of the current weights, which names cached features and checkpoints.
        self.identity = digest(name, weights_digest(model), len(tokenizer))
        if half:
            self.identity = digest(self.identity, "bfloat16")

    def precision(self) -> torch.autocast:
        return torch.autocast(self.model.device.type, torch.bfloat16, self.half)

    def states(self, *texts: Sequence[str | list[str]], **options: bool) -> tuple[Tensor, Any]:
        """Return the last hidden states of a batch, and the tokenizer's output.

        `texts` and `options` go to the tokenizer. Two sequences make a batch of sentence pairs.
        """
        batch = self.tokenizer(
            *map(list, texts),
            padding=True,
            padding_side="right",
            return_tensors="pt",
            verbose=False,
            **options,
        )
        length = batch["input_ids"].shape[1]
        if length > self.tokenizer.model_max_length:
            raise AltiError(
                f"A sentence has {length} tokens, more than {self.name} reads. Remove it."
            )
        model_inputs = {name: value.to(self.model.device) for name, value in batch.items()}
        with self.precision():
            return self.model(**model_inputs).last_hidden_state.float(), batch

    @torch.no_grad()
    def __call__(self, texts: Sequence[str]) -> Array:
        path = self.work / "features" / f"{digest(self.identity, list(texts))}.safetensors"
        with suppress(OSError, KeyError, safetensors.SafetensorError):
            return safetensors.numpy.load_file(path)["features"]
        distinct = list(dict.fromkeys(texts))
        by_text: dict[str, Tensor] = {}
        encoded = self.tokenizer(distinct, verbose=False)["input_ids"]
        lengths = dict(zip(distinct, map(len, encoded), strict=True))
        # Within one autocast, each weight is cast only once.
        with (
            samples.progress_bar(len(distinct), "encoding", self.progress) as bar,
            self.precision(),
        ):
            for group in samples.chunks(sorted(distinct, key=lengths.__getitem__), 64):
                states, _ = self.states(group)
                by_text.update(zip(group, states[:, 0].cpu().clone(), strict=True))
                bar.update(len(group))
        features = torch.stack([by_text[text] for text in texts]).numpy()
        make_folder(path.parent)
        files.write(path, safetensors.numpy.save({"features": features}))
        return features


class StaticBag:
    """The element-wise maximum of the input embeddings of a sentence's tokens."""

    def __init__(self, name: str, model: Any, tokenizer: Any) -> None:
        self.name = f"bag of words, from the static embeddings of {name}"
        self.table = model.get_input_embeddings().weight.detach().cpu()
        self.tokenizer = tokenizer

    def __call__(self, texts: Sequence[str]) -> Array:
        rows = self.tokenizer(list(texts), add_special_tokens=False)["input_ids"]
        return torch.stack([self.table[ids or [0]].amax(0) for ids in rows]).numpy()


class GloveBag:
    """The element-wise maximum of the GloVe vectors of a sentence's words.

    Only the vectors for the words of `texts` are kept, since the whole file can be gigabytes.
    """

    def __init__(self, path: Path, texts: Iterable[str]) -> None:
        if not path.is_file():
            raise AltiError(f"{path} is not a file. Give GloVe's text file, unpacked.")
        self.name = f"bag of words, from {path.name}"
        width = 0  # The first vector sets it.
        self.vectors: dict[str, Array] = {}
        words = {word for text in texts for word in _words(text)}
        wanted = words | set(map(str.lower, words))
        # A very large file is streamed, and for that its encoding must be named.
        encoding = "utf-8-sig" if path.stat().st_size > 2**28 else None
        for number, line in enumerate(lines.read_lines(path, encoding), 1):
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
        return numpy.stack([self._max_pooled(text) for text in texts])

    def _max_pooled(self, text: str) -> Array:
        vectors = [vector for vector in map(self._vector, _words(text)) if vector is not None]
        return numpy.max(vectors or [self.blank], 0)

    def _vector(self, word: str) -> Array | None:
        return self.vectors.get(word, self.vectors.get(word.lower()))


def _words(text: str) -> list[str]:
    """Split a text into words and punctuation, with "n't" and "'s" as words of their own."""
    return re.findall(r"\w+(?=n't)|n't|'\w+|\w+|[^\w\s]", text)


def make_folder(path: Path) -> None:
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise AltiError(
            f"Could not make {path} ({error.strerror}). Choose another with --work."
        ) from error
