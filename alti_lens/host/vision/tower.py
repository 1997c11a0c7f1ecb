"""Run a model's processor and vision tower once, and reuse their output in later passes.

A later pass gets no pixels. Instead, a hook on the embedding puts the tower's output at the image
tokens. For every input, we check that the language model then receives exactly what it receives
in the model's own pass.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from inspect import signature
from itertools import count
from typing import TYPE_CHECKING, Any

import numpy
import torch
from jaxtyping import Bool, Float
from torch import Tensor
from torch.nn.functional import pad

from ...errors import AltiError, advice, log
from ...text import chats, inputs
from ...text.boxes import Image
from ...text.positions import ImageFeatures, Padded, Row
from ..intercept.hooks import intercept, is_hooked
from ..intercept.stopping import EarlyStop
from ..structure import remembered
from ..structure.families import VisionFamily
from . import files, layouts

if TYPE_CHECKING:
    from transformers import ProcessorMixin

_READ = {"input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids", "pixel_values"}
_READ |= {"pixel_attention_mask", "image_grid_thw"}


class Tower:
    """A host's processor and vision tower. It implements the `Vision` protocol."""

    def __init__(self, host: Any, family: VisionFamily) -> None:
        self.host, self.family = host, family
        self.token_id = int(host.setting("image_token_id", host.setting("image_token_index")))
        # The last chat's images and their features, kept since a chat with a reply is read twice.
        self._last: tuple[Sequence[object], ImageFeatures] | None = None

    @functools.cached_property
    def processor(self) -> Any:
        """The processor that the model holds, or else the one saved under its name, or None."""
        if hasattr(self.host.processor, "image_processor"):
            return self.host.processor
        name, processors = (
            self.host.config.name_or_path,
            remembered.about(self.host.model).processors,
        )
        if name and name not in processors:
            processors[name] = load_processor(name)
        return processors.get(name)

    def require_processor(self) -> ProcessorMixin:
        """Return the processor, or say why there is none."""
        if self.processor is None:
            name = self.host.config.name_or_path
            if not name:
                raise AltiError("This model holds no processor. Pass it as tokenizer=.")
            self.processor = _processor_of(name)
        return self.processor

    def row_of(self, text: str, images: Sequence[object], options: Mapping[str, Any]) -> Row:
        """Process a rendered chat, as `apply_chat_template` would."""
        opened = [*map(files.opened, images)]
        processor = self.require_processor()
        options = chats.for_processor(processor, options)
        settings = dict(options["images_kwargs"])  # transformers 4 empties the dict that it gets.
        bos = processor.tokenizer.bos_token
        if bos and text.startswith(bos):
            options["add_special_tokens"] = False
        try:
            encoding = processor(text=[text], images=[opened], **options | {"return_tensors": "pt"})
        except Exception as error:  # Each family and version has its own kinds of error.
            raise AltiError(
                f"The model's processor refuses this chat ({error}). Check its images and "
                f"{advice('chat_options', '--chat-options')}, and that its text holds no image's "
                "mark."
            ) from error
        if self._last and [*map(id, self._last[0])] == [*map(id, images)]:
            return Row(encoding["input_ids"][0].tolist(), sight=self._last[1])
        previews = [
            files.described(files.opaque(image, processor.image_processor)) for image in opened
        ]
        row = self._row_with_features(encoding, previews, settings)
        self._last = (images, row.sight) if row.sight else None
        return row

    def row_from(self, encoding: Mapping[str, object]) -> Row:
        """Read a processor's output. Its images are known only as the processor left them."""
        self.require_processor()
        tensors = {
            name: value if isinstance(value, Tensor) else torch.from_numpy(numpy.asarray(value))
            for name, value in encoding.items()
        }
        mask = tensors.get("attention_mask")
        if tensors["input_ids"].shape[:-1] != (1,) or not (mask is None or mask.all()):
            raise AltiError(
                "A processor's output with images must hold one prompt, without padding. For a "
                "batch, give a list of such outputs, or of chats."
            )
        return self._row_with_features(tensors, None, {})

    def _row_with_features(
        self,
        encoding: Mapping[str, Tensor],
        images: list[Image] | None,
        settings: Mapping[str, object],
    ) -> Row:
        """Run the vision tower, and return the row with each image token's features and box.

        If `images` is None, they are rebuilt from the processor's pixels.
        """
        unknown = set(encoding) - _READ
        if unknown:
            raise AltiError(
                f"The processor's output holds {sorted(unknown)}, which cannot be explained. Give "
                "only text and still images."
            )
        if is_hooked(self.host.embedding):
            raise AltiError(
                "A hook on the embedding does not reach an image's tokens in the model's own "
                "pass, and would in ours. Put it on the first layer's input."
            )
        ids, pixels = encoding["input_ids"][0].tolist(), encoding["pixel_values"]
        inputs.check(self.host.vocabulary, ids, "The prompt with its images")
        is_image = torch.tensor(ids, device="cpu") == self.token_id
        n_tokens = int(is_image.sum())
        views = layouts.views(self.family.layout, encoding, self.token_id, self.processor, n_tokens)
        if images is None:
            images = [*self._rebuilt(views, pixels)]
        elif views[-1].image != len(images) - 1:
            raise AltiError(
                "The processor cut an image in a way that is not known. Switch that off, as with "
                "do_pan_and_scan=False."
            )
        elif self.family.layout == "crop":
            crop = functools.partial(layouts.cropped, self.processor.image_processor, settings)
            views = [replace(view, area=crop(images[view.image])) for view in views]
        boxes = tuple(box for view in views for box in layouts.boxes(view, images[view.image]))

        host = self.host
        arguments = {
            name: tensor.to(host.device)
            for name, tensor in encoding.items()
            if name != "attention_mask"
        }
        arguments["pixel_values"] = arguments["pixel_values"].to(host.weight.dtype)
        expected = self._language_model_inputs(lambda: host.inner(**arguments, use_cache=False))
        features = expected["inputs_embeds"][0, is_image].clone()
        grids = encoding.get("image_grid_thw")
        row = Row(ids, sight=ImageFeatures(self.token_id, features, boxes, tuple(images), grids))
        actual = self._language_model_inputs(lambda: host.forward({host.kind: Padded.of([row])}))
        differing = [name for name in expected if not _are_equal(expected[name], actual.get(name))]
        if differing or len(boxes) != len(features):
            raise AltiError(
                f"{host.name} gives its language model other {', '.join(differing) or 'tokens'} "
                "for this input than we would, so we would explain another run. Give the chat, or "
                "the processor's output as it came."
            )
        return row

    def _rebuilt(self, views: list[layouts.View], pixels: Tensor) -> Iterator[Image]:
        """Yield a preview of each image, by undoing the processor's normalisation."""
        import PIL.Image

        settings = self.processor.image_processor
        mean, deviation = (
            torch.tensor(channels, device="cpu")
            for channels in (settings.image_mean, settings.image_std)
        )
        for values in layouts.rebuilt(views, pixels.float().cpu(), settings):
            colours = (255 * (values.permute(1, 2, 0) * deviation + mean)).round().clamp(0, 255)
            image = PIL.Image.fromarray(colours.byte().numpy())
            yield files.described(image, is_cropped=self.family.layout == "crop")

    def _language_model_inputs(self, run: Callable[[], object]) -> dict[str, Any]:
        """Run a pass up to the language model, and return the tensors that it would receive."""
        received, stop = {}, EarlyStop()

        def keep(_module: object, _args: object, kwargs: dict[str, object]) -> None:
            received.update({k: v for k, v in kwargs.items() if isinstance(v, Tensor | dict)})
            stop.now()

        language = self.host.inner.get_submodule(self.family.language)
        hook = language.register_forward_pre_hook(keep, prepend=True, with_kwargs=True)
        with (
            hook,
            torch.inference_mode(False),
            torch.no_grad(),
            self.host.running(),
            self._as_found(),
            stop,
        ):
            run()
        return received

    @contextmanager
    def _as_found(self) -> Iterator[None]:
        """Put the model's state back afterwards.

        Qwen keeps the last pass's shift of positions on the model, for its next `generate`.
        """
        holder = self.host.inner.model
        with ExitStack() as stack:
            if hasattr(holder, "rope_deltas"):
                stack.callback(setattr, holder, "rope_deltas", holder.rope_deltas)
            yield

    @contextmanager
    def showing(self, padded: Padded) -> Iterator[dict[str, Tensor]]:
        """Feed the batch's images to the pass or generation inside. Yield its extra arguments."""
        ids, sights, device = padded.ids, padded.sights, self.host.device
        is_image = ids == self.token_id
        if int(is_image.sum()) != sum(len(sight.features) for sight in sights):
            raise AltiError(
                "The input has an image's tokens without their image. Give the chat or the "
                "processor's whole output, to a method that leaves those tokens in their places."
            )
        if not sights:
            yield {}
            return
        arguments = {}
        # In transformers 4, Qwen takes no marks and finds the tokens by their id.
        if self.family.marks in signature(type(self.host.inner).forward).parameters:
            arguments[self.family.marks] = is_image.long().to(device)
        grids = [sight.grids for sight in sights if sight.grids is not None]
        if grids:
            arguments["image_grid_thw"] = torch.cat(grids).to(device)
        features = torch.cat([sight.features for sight in sights])
        with self._as_found(), self.placing(is_image, features):
            yield arguments

    def placing(
        self, is_image: Bool[Tensor, "batch src"], features: Float[Tensor, "token d_model"]
    ) -> AbstractContextManager[object]:
        """Return a context in which `features` replace the embeddings where `is_image` is true."""
        passes = count()

        def place(embedded: Tensor) -> Tensor | None:
            # In a generation, later passes hold only the new token, unless there is no cache.
            if next(passes) and embedded.shape[1] < is_image.shape[1]:
                return None
            where = pad(is_image, (0, embedded.shape[1] - is_image.shape[1])).to(embedded.device)
            return embedded.masked_scatter(where[..., None], features.to(embedded))

        return intercept(self.host.embedding, "", place, first=True)


def load_processor(name: str, **hub: object) -> ProcessorMixin | None:
    """Return a checkpoint's processor, or None if it has none that can run here."""
    try:
        return _processor_of(name, **hub)
    except AltiError as error:  # The model still reads text.
        log.info("%s", error)
        return None


def _processor_of(name: str, **hub: object) -> ProcessorMixin:
    from transformers import AutoProcessor

    try:
        processor = AutoProcessor.from_pretrained(name, **hub)
    except (ImportError, OSError, ValueError) as error:
        raise AltiError(
            f"Images need the processor of {name}, which does not load here. Install what it "
            f"lacks, or pass a processor as tokenizer=. transformers says: {str(error).strip()}"
        ) from error
    if not hasattr(processor, "image_processor"):
        raise AltiError(f"{name} comes without an image processor. Pass a processor as tokenizer=.")
    return processor


def _are_equal(first: object, second: object) -> bool:
    if isinstance(first, dict) and isinstance(second, dict):
        return all(_are_equal(value, second.get(name)) for name, value in first.items())
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        return first.equal(second)
    return first is second
