"""Run a model's own processor and vision tower once, and show their output to later passes.

A later pass gets no pixels. In the embedding, the tower's output takes the place of the picture's
tokens. The language model must then be given just what the model's own pass gives it, and that is
checked for every input.
"""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from inspect import signature
from itertools import count
from typing import Any

import numpy
import torch
from jaxtyping import Bool, Float
from torch import Tensor
from torch.nn.functional import pad

from ...errors import AltiError, log
from ...text import chats, inputs
from ...text.boxes import Image
from ...text.positions import Padded, Row, Sight
from ..intercept.hooks import intercept, is_hooked
from ..intercept.stopping import EarlyStop
from ..structure import remembered
from ..structure.families import VisionFamily
from . import files, layouts

_READ = {"input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids", "pixel_values"}
_READ |= {"pixel_attention_mask", "image_grid_thw"}


class Tower:
    """The `Vision` of one call's host."""

    def __init__(self, host: Any, family: VisionFamily) -> None:
        self.host, self.family = host, family
        self.token_id = int(host.setting("image_token_id", host.setting("image_token_index")))
        # The last chat's pictures and what was seen in them. A chat with a reply is read twice.
        self._last: tuple[Sequence[Any], Sight] | None = None

    @functools.cached_property
    def processor(self) -> Any:
        """Give the processor that the model holds, or else the one of its name."""
        if hasattr(self.host.processor, "image_processor"):
            return self.host.processor
        name, known = self.host.config.name_or_path, remembered.about(self.host.model).processors
        if name and name not in known:
            known[name] = load_processor(name)
        return known.get(name)

    def require_processor(self) -> Any:
        """Return the processor, or say why there is none."""
        if self.processor is None:
            name = self.host.config.name_or_path
            if not name:
                raise AltiError("This model holds no processor. Pass it as tokenizer=.")
            self.processor = _processor_of(name)
        return self.processor

    def row_of(self, text: str, pictures: Sequence[Any], options: Mapping[str, Any]) -> Row:
        """Process a rendered chat, as `apply_chat_template` would."""
        opened = [*map(files.opened, pictures)]
        processor = self.require_processor()
        options = chats.for_processor(processor, options)
        settings = dict(options["images_kwargs"])  # transformers 4 empties the dict that it gets.
        if (bos := processor.tokenizer.bos_token) and text.startswith(bos):
            options["add_special_tokens"] = False
        try:
            encoding = processor(text=[text], images=[opened], **options | {"return_tensors": "pt"})
        except Exception as error:  # Each family and version has its own kinds of error.
            raise AltiError(
                f"The model's processor refuses this chat ({error}). Check its pictures and "
                "chat_options, and that its text holds no picture's mark."
            ) from error
        if self._last and [*map(id, self._last[0])] == [*map(id, pictures)]:
            return Row(encoding["input_ids"][0].tolist(), sight=self._last[1])
        images = [files.described(files.opaque(one, processor.image_processor)) for one in opened]
        row = self._seen(encoding, images, settings)
        self._last = (pictures, row.sight) if row.sight else None
        return row

    def row_from(self, encoding: Mapping[str, Any]) -> Row:
        """Read a processor's output. Its pictures are known only as the processor left them."""
        self.require_processor()
        given = {
            name: u if isinstance(u, Tensor) else torch.from_numpy(numpy.asarray(u))
            for name, u in encoding.items()
        }
        mask = given.get("attention_mask")
        if given["input_ids"].shape[:-1] != (1,) or not (mask is None or mask.all()):
            raise AltiError(
                "A processor's output with pictures must hold one prompt, without padding. For a "
                "batch, give a list of such outputs, or of chats."
            )
        return self._seen(given, None, {})

    def _seen(
        self, encoding: Mapping[str, Any], images: list[Image] | None, settings: Mapping[str, Any]
    ) -> Row:
        if unknown := set(encoding) - _READ:
            raise AltiError(
                f"The processor's output holds {sorted(unknown)}, which cannot be explained. Give "
                "only text and still pictures."
            )
        if is_hooked(self.host.embedding):
            raise AltiError(
                "A hook on the embedding does not reach a picture's tokens in the model's own "
                "pass, and would in ours. Put it on the first layer's input."
            )
        ids, pixels = encoding["input_ids"][0].tolist(), encoding["pixel_values"]
        inputs.check(self.host.vocabulary, ids, "The prompt with its pictures")
        is_seen = torch.tensor(ids, device="cpu") == self.token_id
        terms = encoding, self.token_id, self.processor, int(is_seen.sum())
        views = layouts.views(self.family.layout, *terms)
        if images is None:
            images = [*self._rebuilt(views, pixels)]
        elif views[-1].image != len(images) - 1:
            raise AltiError(
                "The processor cut a picture in a way that is not known. Switch that off, as with "
                "do_pan_and_scan=False."
            )
        elif self.family.layout == "crop":
            crop = functools.partial(layouts.cropped, self.processor.image_processor, settings)
            views = [replace(view, area=crop(images[view.image])) for view in views]
        boxes = tuple(box for view in views for box in layouts.boxes(view, images[view.image]))

        host = self.host
        given = {
            name: u.to(host.device) for name, u in encoding.items() if name != "attention_mask"
        }
        given["pixel_values"] = given["pixel_values"].to(host.weight.dtype)
        own = self._handed_on(lambda: host.inner(**given, use_cache=False))
        features = own["inputs_embeds"][0, is_seen].clone()
        grids = encoding.get("image_grid_thw")
        row = Row(ids, sight=Sight(self.token_id, features, boxes, tuple(images), grids))
        ours = self._handed_on(lambda: host.forward({host.kind: Padded.of([row])}))
        differing = [name for name in own if not _are_equal(own[name], ours.get(name))]
        if differing or len(boxes) != len(features):
            raise AltiError(
                f"{host.name} gives its language model other {', '.join(differing) or 'tokens'} "
                "for this input than we would, so we would explain another run. Give the chat, or "
                "the processor's output as it came."
            )
        return row

    def _rebuilt(self, views: list[layouts.View], pixels: Tensor) -> Iterator[Image]:
        import PIL.Image

        settings = self.processor.image_processor
        mean, deviation = (
            torch.tensor(u, device="cpu") for u in (settings.image_mean, settings.image_std)
        )
        for values in layouts.rebuilt(views, pixels.float().cpu(), settings):
            colours = (255 * (values.permute(1, 2, 0) * deviation + mean)).round().clamp(0, 255)
            picture = PIL.Image.fromarray(colours.byte().numpy())
            yield files.described(picture, is_cropped=self.family.layout == "crop")

    def _handed_on(self, run: Callable[[], Any]) -> dict[str, Any]:
        """Run a pass as far as the language model, and give the tensors that this would get."""
        handed, stop = {}, EarlyStop()

        def keep(_module: Any, _args: Any, kwargs: dict[str, Any]) -> None:
            handed.update({k: v for k, v in kwargs.items() if isinstance(v, Tensor | dict)})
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
        return handed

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
        """Show the pictures to the pass or generation inside, and give its further arguments."""
        ids, sights, device = padded.ids, padded.sights, self.host.device
        is_seen = ids == self.token_id
        if int(is_seen.sum()) != sum(len(sight.features) for sight in sights):
            raise AltiError(
                "The input has a picture's tokens without their picture. Give the chat or the "
                "processor's whole output, to a method that leaves those tokens in their places."
            )
        if not sights:
            yield {}
            return
        given = {}
        # In transformers 4, Qwen takes no marks and finds the tokens by their id.
        if self.family.marks in signature(type(self.host.inner).forward).parameters:
            given[self.family.marks] = is_seen.long().to(device)
        if grids := [sight.grids for sight in sights if sight.grids is not None]:
            given["image_grid_thw"] = torch.cat(grids).to(device)
        features = torch.cat([sight.features for sight in sights])
        with self._as_found(), self.placing(is_seen, features):
            yield given

    def placing(
        self, is_seen: Bool[Tensor, "batch src"], features: Float[Tensor, "token d_model"]
    ) -> Any:
        """Put features into the embedding of the next pass, where `is_seen`."""
        passes = count()

        def place(embedded: Tensor) -> Tensor | None:
            # In a generation, later passes hold only the new token, unless there is no cache.
            if next(passes) and embedded.shape[1] < is_seen.shape[1]:
                return None
            where = pad(is_seen, (0, embedded.shape[1] - is_seen.shape[1])).to(embedded.device)
            return embedded.masked_scatter(where[..., None], features.to(embedded))

        return intercept(self.host.embedding, "", place, first=True)


def load_processor(name: str, **hub: Any) -> Any:
    """Give a checkpoint's processor, or None if it has none that can run here."""
    try:
        return _processor_of(name, **hub)
    except AltiError as error:  # The model still reads text.
        log.info("%s", error)
        return None


def _processor_of(name: str, **hub: Any) -> Any:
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


def _are_equal(one: Any, other: Any) -> bool:
    if isinstance(one, dict) and isinstance(other, dict):
        return all(_are_equal(value, other.get(name)) for name, value in one.items())
    if isinstance(one, Tensor) and isinstance(other, Tensor):
        return one.equal(other)
    return one is other
