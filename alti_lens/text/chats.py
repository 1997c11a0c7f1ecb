"""Render a chat with its template, and locate the prompt, the reply and each message in the text.

To learn where the template puts a message, we render the chat again with a placeholder for that
message's text, and compare the two renderings. We never search for the text itself, because the
template's markers or another message might contain it too.
"""

import datetime
import inspect
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ..errors import AltiError, advice

Chat = Sequence[Mapping[str, Any]]
CharacterRange = tuple[int, int]  # The first character, and one past the last.

# Digits, because a template may change the case of its text, or escape it as JSON.
_PLACEHOLDER, _OTHER_PLACEHOLDER = "730519628470315", "846201937560428"
_ENDING_OPTIONS = ("add_generation_prompt", "continue_final_message")
# The dicts in which a processor takes its settings. The first may hold the others.
_OPTION_GROUPS = ("processor_kwargs", "common_kwargs", "text_kwargs", "images_kwargs")


@dataclass(frozen=True)
class Rendered:
    """A chat as one string, with the places of its messages."""

    text: str
    # Each text that the user passed, in order: its characters, and its author, as in "0: system".
    written: list[tuple[CharacterRange, str]]
    images: Sequence[object] = ()  # Each is a PIL image or a path, in the order of the chat.


class Template:
    """A tokenizer's or processor's chat template, with the user's options for it."""

    def __init__(self, owner: Any, options: Mapping[str, object]) -> None:
        if not getattr(owner, "chat_template", None) and "chat_template" not in options:
            raise AltiError("This model has no chat template. Give its prompt as a string.")
        self.owner = owner  # The tokenizer or processor that holds the template.
        self.ending = {name: options[name] for name in _ENDING_OPTIONS if name in options}
        excluded = {*_ENDING_OPTIONS, *_OPTION_GROUPS, *_image_settings(owner)}
        self.options: dict[str, Any] = {
            name: value for name, value in options.items() if name not in excluded
        }
        for name, value in self.options.items():
            if isinstance(value, datetime.date):  # transformers 5 would print it as "<date>".
                self.options[name] = str(value)

    def text(self, messages: Chat, **options: object) -> str:
        """Render a chat."""
        if hasattr(self.owner, "image_processor"):  # Its template may skip a plain string.
            messages = [
                {**message, "content": parts_of(message)} if message.get("content") else message
                for message in messages
            ]
        try:
            options = self.options | options | {"tokenize": False}
            return str(self.owner.apply_chat_template(list(messages), **options))
        except Exception as error:  # A template is a program, and may raise any error.
            raise AltiError(
                f"The model's chat template refuses this chat ({error}). Check the roles, their "
                f"order, and {advice('chat_options', '--chat-options')}."
            ) from error

    def render(self, messages: Chat, **ending: object) -> Rendered:
        """Render a chat, and locate its messages and documents in the text."""
        text = self.text(messages, **ending)
        written = []
        for author, copy, options in self._copies_with_placeholder(messages):
            surroundings = self.text(copy, **ending | options).split(_PLACEHOLDER)
            written += [(stretch, author) for stretch in _gaps(text, surroundings)]
        return Rendered(text, sorted(written), images_of(messages))

    def prompt_and_reply(self, messages: Chat) -> tuple[Rendered, str]:
        """Split a chat that ends with the assistant's message into its prompt and that reply.

        The prompt is rendered as for generation, since some templates write a system message only
        then. The reply is the template's text for the last message, without the end-of-turn marker.
        """
        *history, last = messages
        if not history:
            raise AltiError("The assistant's message answers nothing. Put the user's before it.")
        prompt = self.render(history, add_generation_prompt=True)

        # Find the template's own text after the history. `opening` follows it in a generation
        # prompt. In a finished chat, `lead` comes before the reply and `closing` after the reply.
        stub_reply = {
            "role": "assistant",
            "content": _shaped_like(last.get("content"), _PLACEHOLDER),
        }
        stub_content = _shaped_like(history[-1].get("content"), _OTHER_PLACEHOLDER)
        stub_history = [*history[:-1], {**history[-1], "content": stub_content}]
        opening = self.text(stub_history, add_generation_prompt=True)
        opening = opening.rpartition(_OTHER_PLACEHOLDER)[2]
        lead, _, closing = self.text([*stub_history, stub_reply]).partition(_PLACEHOLDER)
        lead = lead.rpartition(_OTHER_PLACEHOLDER)[2]

        # Cut the assistant's turn out of the finished chat.
        before_reply = self.text([*history, stub_reply]).partition(_PLACEHOLDER)[0]
        history_text = before_reply.removesuffix(lead)
        chat_text = self.text(messages)
        if not (chat_text.startswith(history_text) and prompt.text.endswith(opening)):
            raise AltiError(
                "The chat template rewrites the earlier messages for this reply, so it is not "
                "clear where the reply starts. Leave it out, and give its text as the target."
            )
        turn = self._without_closing(chat_text[len(history_text) :], closing)

        lead, reply = _split_turn(turn, lead, opening, _text_of(last.get("content")))
        return replace(prompt, text=prompt.text.removesuffix(opening) + lead), reply

    def fixed_texts(self) -> tuple[list[str], list[str]]:
        """Return the texts that the template itself writes: at a chat's start, and anywhere."""
        starts, others = set(), set()
        for roles in ("user", "system user", "user assistant", "user assistant user"):
            chat = [{"role": role, "content": _PLACEHOLDER} for role in roles.split()]
            for as_prompt in (True, False):
                try:
                    start, *rest = self.text(chat, add_generation_prompt=as_prompt).split(
                        _PLACEHOLDER
                    )
                except AltiError:  # Many templates have no system role.
                    continue
                starts.add(start)
                if hasattr(self.owner, "image_processor"):  # No space may come before an image.
                    starts.add(start.rstrip())
                others.update(rest)
        return _longest_first(starts), _longest_first(starts | others)

    def reasoning_markers(self) -> list[tuple[str, str]]:
        """Return the pair of texts that this template puts around a reply's reasoning, if any."""
        question = {"role": "user", "content": "?"}
        fields = dict.fromkeys(("reasoning_content", "reasoning", "thinking"), _OTHER_PLACEHOLDER)
        reply = {"role": "assistant", "content": _PLACEHOLDER, **fields}
        try:
            prompt = self.text([question], add_generation_prompt=True)
            chat_text = self.text([question, reply])
        except AltiError:
            return []
        before, reasoning, after = chat_text.partition(_OTHER_PLACEHOLDER)
        opening = before.removeprefix(prompt).strip() or before.strip().rpartition("\n")[2]
        ending = after.partition(_PLACEHOLDER)[0].strip()
        if reasoning and opening and ending:
            return [(opening, ending)]
        return []

    def _without_closing(self, turn: str, closing: str) -> str:
        """Remove the end-of-turn marker from the assistant's turn."""
        if turn.endswith(closing):
            return turn.removesuffix(closing)
        # A tool call may end with another token than a message does.
        added = getattr(self.owner, "tokenizer", self.owner).added_tokens_decoder.values()
        turn = turn.rstrip()
        endings = (
            token.content for token in added if token.special and turn.endswith(token.content)
        )
        return turn.removesuffix(next(endings, ""))

    def _copies_with_placeholder(
        self, messages: Chat
    ) -> Iterator[tuple[str, Chat, dict[str, object]]]:
        """Yield the author, chat and options for each text, with a placeholder in its place."""
        for k, message in enumerate(messages):
            for content in _with_each_text_replaced(message.get("content")):
                copy = [*messages[:k], {**message, "content": content}, *messages[k + 1 :]]
                yield f"{k}: {message['role']}", copy, {}
        documents = list(self.options.get("documents") or ())
        for k, document in enumerate(documents):
            for name, value in document.items():
                if isinstance(value, str) and value.strip():
                    copies = [*documents[:k], {**document, name: _PLACEHOLDER}, *documents[k + 1 :]]
                    yield f"document {k}", messages, {"documents": copies}


def _split_turn(turn: str, lead: str, opening: str, content: str) -> tuple[str, str]:
    """Split the assistant's turn into the end of the prompt and the text that was generated.

    Args:
        turn: the turn as the template renders it, without the end-of-turn marker.
        lead: what the template writes before an ordinary reply in a finished chat.
        opening: what the template writes at the end of a generation prompt.
        content: the message's text, as the user passed it.
    """
    if not turn.startswith(lead):  # Reasoning or a tool call starts in a way of its own.
        lead = opening if turn.startswith(opening) else _common_start(lead, turn)
    reply = turn[len(lead) :]

    if content.strip() != reply.strip() and content.rstrip().endswith(reply.rstrip() or "\0"):
        # The template drops the reasoning of a finished turn, but the model did generate it.
        marker = opening[len(_common_start(lead, opening)) :].strip()
        lead, reply = opening, content
        if marker and content.lstrip().startswith(marker):  # The prompt has this marker already.
            reply = content.lstrip().removeprefix(marker).lstrip("\n")
    elif reply.strip() and lead.startswith(opening) and lead[len(opening) :].isspace():
        lead, reply = opening, turn[len(opening) :]

    if not reply.strip():
        return opening, ""
    prompt_end = lead.rstrip(" ")  # A space belongs to the next word.
    return prompt_end, lead[len(prompt_end) :] + reply


def for_processor(processor: object, options: Mapping[str, object]) -> dict[str, Any]:
    """Return those of a chat's options that the processor reads.

    However they were nested, all the settings for images come back under `images_kwargs`.
    """
    known = _image_settings(processor)
    accepted = {*known, *_OPTION_GROUPS}
    chosen = {name: value for name, value in options.items() if name in accepted}
    for group in _OPTION_GROUPS:
        inner = chosen.pop(group, None) or {}
        if not isinstance(inner, Mapping):
            raise AltiError(f'{group} must be a dict, such as {{"do_pad": True}}.')
        if group == "images_kwargs":
            known |= inner.keys()
        chosen |= inner
    for_images = {name: chosen.pop(name) for name in known & chosen.keys()}
    return chosen | {"images_kwargs": for_images}


def _image_settings(processor: object) -> set[str]:
    """Return the names of the settings that a processor's image processor takes."""
    image_processor = getattr(processor, "image_processor", None)
    if image_processor is None:
        return set()
    if hasattr(image_processor, "valid_kwargs"):
        names = set(image_processor.valid_kwargs.__annotations__)
    else:  # The slow image processors of transformers 4 name each setting as a parameter.
        names = set(inspect.signature(image_processor.preprocess).parameters)
    return names - {"images", "kwargs", "return_tensors"}


def written_in(text: str, starts: list[str], between: list[str]) -> list[CharacterRange] | None:
    """Locate the user's texts in a prompt that was already rendered by a chat template.

    `starts` and `between` come from `Template.fixed_texts`. Return None if `text` does not start
    as a rendered chat does.
    """
    if not any(text.startswith(start) for start in starts):
        return None
    edges = [0]
    for match in re.finditer("|".join(map(re.escape, between)), text):
        edges += match.span()
    edges.append(len(text))
    gaps = zip(edges[::2], edges[1::2], strict=True)
    return [(start, stop) for start, stop in gaps if start < stop]


def parts_of(message: Mapping[str, object]) -> list[Mapping[str, Any]]:
    """Return a message's content as a list of parts, such as {"type": "text", "text": ...}."""
    content = message.get("content")
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    if isinstance(content, list | tuple):
        return [part for part in content if isinstance(part, Mapping)]
    return []


def images_of(messages: Chat) -> list[Any]:
    """Return each image of a chat, from any key that transformers reads, or None if it is unset."""
    images = []
    for message in messages:
        for part in parts_of(message):
            if part.get("type") == "image":
                values = (part.get(key) for key in ("image", "path", "url"))
                images.append(next((value for value in values if value is not None), None))
    return images


def user_message(question: str, images: Sequence[object] = ()) -> dict[str, object]:
    """Return a user's message that shows `images` and then asks `question`."""
    if not images:
        return {"role": "user", "content": question}
    parts = [{"type": "image", "image": image} for image in images]
    return {"role": "user", "content": [*parts, {"type": "text", "text": question}]}


def _text_of(content: object) -> str:
    return "".join(part.get("text") or "" for part in parts_of({"content": content}))


def _shaped_like(content: object, text: str) -> str | list[dict[str, str]]:
    """Return `text` as a list of parts if `content` is a list. Some templates read only one way."""
    if isinstance(content, list | tuple):
        return [{"type": "text", "text": text}]
    return text


def _with_each_text_replaced(content: object) -> Iterator[object]:
    """Yield a copy of a message's content for each text in it, with a placeholder for that text."""
    if isinstance(content, list | tuple):
        for k, part in enumerate(content):
            if isinstance(part, Mapping) and (part.get("text") or "").strip():
                yield [*content[:k], {**part, "text": _PLACEHOLDER}, *content[k + 1 :]]
    elif content and str(content).strip():
        yield _PLACEHOLDER


def _gaps(text: str, surroundings: list[str]) -> list[CharacterRange]:
    """Locate the parts of `text` between `surroundings`, a rendering split at its placeholders."""
    if len(surroundings) == 1:  # The template does not write this text.
        return []
    size = (len(text) - sum(map(len, surroundings))) // (len(surroundings) - 1)
    start = len(surroundings[0])
    if size > 0 and text[start : start + size].join(surroundings) == text:
        starts = (
            len("".join(surroundings[: k + 1])) + k * size for k in range(len(surroundings) - 1)
        )
        return [(start, start + size) for start in starts]
    # The surroundings depend on the message's text, for example where it holds reasoning.
    start = len(_common_start(text, surroundings[0]))
    stop = len(text) - len(_common_start(text[::-1], surroundings[-1][::-1]))
    return [(start, stop)] if start < stop else []


def _longest_first(texts: set[str]) -> list[str]:
    return sorted((text for text in texts if text.strip()), key=lambda text: (-len(text), text))


def _common_start(first: str, second: str) -> str:
    return os.path.commonprefix([first, second])  # noqa: RUF071
