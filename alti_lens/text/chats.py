"""A chat as its template writes it: the prompt, the reply, and where each message stands.

The template does all the writing. To learn where it puts something, we render the chat once more
with a mark in that place and compare. No message is ever searched for by its text, which a marker
or another message might also hold.
"""

import datetime
import inspect
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ..errors import AltiError

Chat = Sequence[Mapping[str, Any]]
Stretch = tuple[int, int]  # The first character, and one past the last.

# Digits, because a template may change the case of its text, or escape it as JSON.
_MARK, _OTHER_MARK = "730519628470315", "846201937560428"
_ENDINGS = ("add_generation_prompt", "continue_final_message")
# The dicts in which a processor takes its settings. The first may hold the others.
_GROUPS = ("processor_kwargs", "common_kwargs", "text_kwargs", "images_kwargs")


@dataclass(frozen=True)
class Rendered:
    text: str
    # What the user wrote, in order: its characters, and its author such as "0: system".
    written: list[tuple[Stretch, str]]
    images: Sequence[Any] = ()  # Each a PIL image or a path, in the order of the chat.


class Template:
    """A tokenizer's or processor's chat template, with the user's options for it."""

    def __init__(self, owner: Any, options: Mapping[str, Any]) -> None:
        if not getattr(owner, "chat_template", None) and "chat_template" not in options:
            raise AltiError("This model has no chat template. Give its prompt as a string.")
        self.owner = owner
        self.ending = {name: options[name] for name in _ENDINGS if name in options}
        others = {*_ENDINGS, *_GROUPS, *_image_settings(owner)}
        # A template prints a date as this text. Given the object, transformers 5 prints "<date>".
        self.options: dict[str, Any] = {
            name: str(value) if isinstance(value, datetime.date) else value
            for name, value in options.items()
            if name not in others
        }

    def text(self, messages: Chat, **options: Any) -> str:
        """Render a chat."""
        if hasattr(self.owner, "image_processor"):  # Its template may skip a plain string.
            messages = [
                {**message, "content": parts_of(message)} if message.get("content") else message
                for message in messages
            ]
        try:
            options = self.options | options | {"tokenize": False}
            return str(self.owner.apply_chat_template(list(messages), **options))
        except Exception as error:  # A template is a program, and raises what it likes.
            raise AltiError(
                f"The model's chat template refuses this chat ({error}). Check the roles, their "
                "order, and chat_options."
            ) from error

    def render(self, messages: Chat, **ending: Any) -> Rendered:
        """Render a chat, and find where its messages and documents stand."""
        text, written = self.text(messages, **ending), []
        for author, marked, options in self._marked_copies(messages):
            around = self.text(marked, **ending | options).split(_MARK)
            written += [(stretch, author) for stretch in _gaps(text, around)]
        return Rendered(text, sorted(written), images_of(messages))

    def prompt_and_reply(self, messages: Chat) -> tuple[Rendered, str]:
        """Split a chat that ends with the assistant's message, as it was when that was generated.

        The history is that of the generation prompt, since some templates write a system message
        only there. The reply is what the template writes for it, without the end of the turn.
        """
        *history, last = messages
        if not history:
            raise AltiError("The assistant's message answers nothing. Put the user's before it.")
        prompt = self.render(history, add_generation_prompt=True)
        blank = {"role": "assistant", "content": _like(last.get("content"), _MARK)}
        before = {**history[-1], "content": _like(history[-1].get("content"), _OTHER_MARK)}
        # What follows the last message of the history: in a prompt, and before a written reply.
        opening = self.text([*history[:-1], before], add_generation_prompt=True)
        opening = opening.rpartition(_OTHER_MARK)[2]
        lead, _, closing = self.text([*history[:-1], before, blank]).partition(_MARK)
        lead = lead.rpartition(_OTHER_MARK)[2]
        earlier = self.text([*history, blank]).partition(_MARK)[0].removesuffix(lead)
        whole = self.text(messages)
        if not (whole.startswith(earlier) and prompt.text.endswith(opening)):
            raise AltiError(
                "The chat template rewrites the earlier messages for this reply, so it is not "
                "clear where the reply starts. Leave it out, and give its text as the target."
            )
        turn = self._without_closing(whole[len(earlier) :], closing)
        if not turn.startswith(lead):  # Reasoning or a tool call starts in a way of its own.
            lead = opening if turn.startswith(opening) else _common_start(lead, turn)
        reply, said = turn[len(lead) :], _words(last.get("content"))
        if said.strip() != reply.strip() and said.rstrip().endswith(reply.rstrip() or "\0"):
            # The template drops the reasoning of a finished turn, which the model did generate.
            opened = opening[len(_common_start(lead, opening)) :]
            is_repeated = opened.strip() and said.lstrip().startswith(opened.strip())
            lead = opening
            reply = said.lstrip().removeprefix(opened.strip()).lstrip("\n") if is_repeated else said
        elif reply.strip() and lead.startswith(opening) and lead[len(opening) :].isspace():
            lead, reply = opening, turn[len(opening) :]
        kept = lead.rstrip(" ") if reply.strip() else opening  # A space belongs to the next word.
        reply = lead[len(kept) :] + reply if reply.strip() else ""
        return replace(prompt, text=prompt.text.removesuffix(opening) + kept), reply

    def own_words(self) -> tuple[list[str], list[str]]:
        """Give what the template itself writes: at a chat's start, and anywhere."""
        starts, others = set(), set()
        for roles in ("user", "system user", "user assistant", "user assistant user"):
            chat = [{"role": role, "content": _MARK} for role in roles.split()]
            for opens in (True, False):
                try:
                    start, *rest = self.text(chat, add_generation_prompt=opens).split(_MARK)
                except AltiError:  # Many templates have no system role.
                    continue
                starts.add(start)
                if hasattr(self.owner, "image_processor"):  # No space may come before a picture.
                    starts.add(start.rstrip())
                others.update(rest)
        return _longest_first(starts), _longest_first(starts | others)

    def reasoning_markers(self) -> list[tuple[str, str]]:
        """Give what this template writes before and after the reasoning of a reply, if anything."""
        asked = [{"role": "user", "content": "?"}]
        thought = dict.fromkeys(("reasoning_content", "reasoning", "thinking"), _OTHER_MARK)
        try:
            prompt = self.text(asked, add_generation_prompt=True)
            whole = self.text([*asked, {"role": "assistant", "content": _MARK, **thought}])
        except AltiError:
            return []
        before, is_written, rest = whole.partition(_OTHER_MARK)
        opening = before.removeprefix(prompt).strip() or before.strip().rpartition("\n")[2]
        ending = rest.partition(_MARK)[0].strip()
        return [(opening, ending)] if is_written and opening and ending else []

    def _without_closing(self, turn: str, closing: str) -> str:
        if turn.endswith(closing):
            return turn.removesuffix(closing)
        # A tool call may end with another token than a message does.
        ends = getattr(self.owner, "tokenizer", self.owner).added_tokens_decoder.values()
        turn = turn.rstrip()
        end = (token.content for token in ends if token.special and turn.endswith(token.content))
        return turn.removesuffix(next(end, ""))

    def _marked_copies(self, messages: Chat) -> Iterator[tuple[str, Chat, dict[str, Any]]]:
        """For each text that the user wrote, give its author, and the chat with a mark for it."""
        for k, message in enumerate(messages):
            for content in _with_each_text_marked(message.get("content")):
                marked = [*messages[:k], {**message, "content": content}, *messages[k + 1 :]]
                yield f"{k}: {message['role']}", marked, {}
        documents = list(self.options.get("documents") or ())
        for k, document in enumerate(documents):
            for name, value in document.items():
                if isinstance(value, str) and value.strip():
                    others = [*documents[:k], {**document, name: _MARK}, *documents[k + 1 :]]
                    yield f"document {k}", messages, {"documents": others}


def for_processor(processor: Any, options: Mapping[str, Any]) -> dict[str, Any]:
    """Return those of a chat's options that the processor reads.

    However they were nested, all the settings for images come back under `images_kwargs`.
    """
    known = _image_settings(processor)
    chosen = {name: value for name, value in options.items() if name in known or name in _GROUPS}
    for group in _GROUPS:
        inner = chosen.pop(group, None) or {}
        if not isinstance(inner, Mapping):
            raise AltiError(f'{group} must be a dict, such as {{"do_pad": True}}.')
        if group == "images_kwargs":
            known |= inner.keys()
        chosen |= inner
    for_images = {name: chosen.pop(name) for name in known & chosen.keys()}
    return chosen | {"images_kwargs": for_images}


def _image_settings(processor: Any) -> set[str]:
    """Return the names of the settings that a processor's image processor takes."""
    image_processor = getattr(processor, "image_processor", None)
    if image_processor is None:
        return set()
    if hasattr(image_processor, "valid_kwargs"):
        names = set(image_processor.valid_kwargs.__annotations__)
    else:  # The slow image processors of transformers 4 name each setting as a parameter.
        names = set(inspect.signature(image_processor.preprocess).parameters)
    return names - {"images", "kwargs", "return_tensors"}


def written_in(text: str, starts: list[str], between: list[str]) -> list[Stretch] | None:
    """Find what the user wrote in a prompt that is already rendered. None if it is no such text.

    `starts` and `between` are the template's `own_words`.
    """
    if not any(text.startswith(start) for start in starts):
        return None
    hits = [hit.span() for hit in re.finditer("|".join(map(re.escape, between)), text)]
    ends = [0, *(edge for hit in hits for edge in hit), len(text)]
    return [(a, b) for a, b in zip(ends[::2], ends[1::2], strict=True) if a < b]


def parts_of(message: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """Give a message's content as a list of parts, each with its `type`."""
    content = message.get("content")
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    is_list = isinstance(content, list | tuple)
    return [part for part in content if isinstance(part, Mapping)] if is_list else []  # type: ignore[union-attr]


def images_of(messages: Chat) -> list[Any]:
    """Give the picture of each part that is one, under any of the keys that transformers reads."""
    parts = (part for one in messages for part in parts_of(one) if part.get("type") == "image")
    keys = ("image", "path", "url")
    return [next((part[k] for k in keys if part.get(k) is not None), None) for part in parts]


def asking(question: str, images: Sequence[Any] = ()) -> dict[str, Any]:
    """Make the user's message that shows some pictures and then asks a question."""
    parts = [{"type": "image", "image": picture} for picture in images]
    content = [*parts, {"type": "text", "text": question}] if images else question
    return {"role": "user", "content": content}


def _words(content: Any) -> str:
    return "".join(part.get("text") or "" for part in parts_of({"content": content}))


def _like(content: Any, text: str) -> Any:
    """Give text in the form of this content, since some templates read only one of the two."""
    return [{"type": "text", "text": text}] if isinstance(content, list | tuple) else text


def _with_each_text_marked(content: Any) -> Iterator[Any]:
    if isinstance(content, list | tuple):
        for k, part in enumerate(content):
            if isinstance(part, Mapping) and (part.get("text") or "").strip():
                yield [*content[:k], {**part, "text": _MARK}, *content[k + 1 :]]
    elif content and str(content).strip():
        yield _MARK


def _gaps(text: str, around: list[str]) -> list[Stretch]:
    """Find what `text` has in the places between `around`, which was rendered with marks there."""
    if len(around) == 1:  # The template does not write this text.
        return []
    size = (len(text) - sum(map(len, around))) // (len(around) - 1)
    start = len(around[0])
    if size > 0 and text[start : start + size].join(around) == text:
        starts = (len("".join(around[: k + 1])) + k * size for k in range(len(around) - 1))
        return [(start, start + size) for start in starts]
    # The template's own words depend on this text, as where it holds reasoning.
    start = len(_common_start(text, around[0]))
    stop = len(text) - len(_common_start(text[::-1], around[-1][::-1]))
    return [(start, stop)] if start < stop else []


def _longest_first(texts: set[str]) -> list[str]:
    return sorted((text for text in texts if text.strip()), key=lambda text: (-len(text), text))


def _common_start(one: str, other: str) -> str:
    return os.path.commonprefix([one, other])  # noqa: RUF071
