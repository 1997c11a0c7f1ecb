"""The roles that a task file's columns play, for every command."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, TypedDict, Unpack

from ..errors import AltiError
from .layout import FileLayout, Role


class ReadOptions(TypedDict, total=False):
    """The options for reading a task file, as `al.run` describes them."""

    columns: Mapping[str, str | None] | None
    format: str | None
    encoding: str | None
    quotes: bool | None
    sheet: str | None
    header_row: int | None
    key: str | None
    verbatim: bool
    ids: bool | None


# These patterns match a column's name in lower case, without spaces, hyphens and underscores.
# `_ENDING` is an optional ending, such as the `_token_id` of `correct_token_id`.
_ENDING = "(answers?|labels?|words?|tokens?|targets?|text|str)?(idx|ids?|index)?"
_OUTPUT = "(model|assistant)?(completion|continuation|response|output|generation|reply)"
_CORRUPTED = "(corrupt(ed)?|patch(ed)?|counterfactual|cf)"
_ANSWER_NAMES = (
    f"(clean|correct|true|gold|good|right|expected)(answers?|labels?|words?|tokens?|targets?)"
    f"(idx|ids?)?|(correct|gold|good|expected|answers?|targets?|labels?){_ENDING}|{_OUTPUT}"
    "|target(true|new)|next(token|word)|groundtruth|answerkey|choices|.*wordgood|io(token|name)?"
)
_INCORRECT_NAMES = (
    f"(incorrect|wrong|bad|false|foil|distractors?|contrast(ive)?){_ENDING}|targetfalse|.*wordbad"
    f"|{_CORRUPTED}(answers?|labels?|targets?)(idx|ids?)?"
)
_CORRUPTED_NAMES = (
    f"{_CORRUPTED}(prefix|prompt|text|input|sentence|hard|easy)?s?|.*counterfactual"
    "|(prompt|text|input|sentence)(corrupt(ed)?|cf|bad)"
)
_IMAGE_NAMES = (
    "(image|img|picture|photo)s?(path|file|filename|name|url|bytes)?s?|filename|pixelvalues"
)

_ANSWER = Role("answer", ("answer",), _ANSWER_NAMES)
_INCORRECT = Role("incorrect", ("incorrect",), _INCORRECT_NAMES)
# A role without default columns gets a column only if the user names one or the model needs it.
_IMAGES = Role("image", (), _IMAGE_NAMES, holds=r".*\.(png|jpe?g|webp|gif|bmp|tiff?)")

RUN = (
    Role("text", ("text", "source", "messages"), also=("source", "messages")),
    _ANSWER,
    _INCORRECT,
    Role("target", ("target",), f"{_OUTPUT}|mt|tgt|translation|hyp(othesis)?|targettext"),
    Role("pair", (), "pair|textpair|text2|sentence2|hypothesis|passage|context"),
    Role("label", ()),
    _IMAGES,
)
CITE = (
    Role("text", ("question", "messages", "text"), also=("question", "messages")),
    Role("context", ("context",), "(retrieved)?(context|passage|document|doc|chunk)s?"),
    Role("system", ("system",), "system(prompt|message)"),
    replace(_ANSWER, resembles=_OUTPUT),
    _IMAGES,
)
CIRCUIT = (
    Role("clean", ("clean",)),
    Role("corrupted", ("corrupted",), _CORRUPTED_NAMES),
    replace(_ANSWER, columns=("answer", "correct_idx")),
    replace(_INCORRECT, columns=("incorrect", "incorrect_idx")),
)
TEXTS = (Role("text", ("one_prefix_prefix", "text", "sentence")),)
PROMPTS = (
    *TEXTS,
    replace(_ANSWER, columns=("one_prefix_word_good", "answer")),
    replace(_INCORRECT, columns=("one_prefix_word_bad", "incorrect")),
)
EVIDENCE = (
    *PROMPTS[:1],
    replace(PROMPTS[1], required=True),
    PROMPTS[2],
    Role("evidence", ("target", "evidence"), required=True),
    Role("phrase", ("target_phrase",)),
)
_TRANSLATIONS = Role("source", ("src", "source")), Role("target", ("mt", "target"), required=True)
HALLUCINATION_KINDS = ("repetitions", "strong-unsupport", "full-unsupport")
HALLUCINATIONS = (
    *_TRANSLATIONS,
    *(Role(name, (name,)) for name in ("label", *HALLUCINATION_KINDS)),
)
ALIGNMENT = (*_TRANSLATIONS, Role("links", ("links",), required=True))


def layout(roles: Sequence[Role], **reading: Unpack[ReadOptions]) -> FileLayout:
    """Return the layout of one file with these roles, of which the first is the main one.

    `columns` names the user's column for a role. None or "" says that no column plays it.
    """
    spellings = {spelling: role.name for role in roles for spelling in (role.name, *role.also)}
    options: dict[str, Any] = dict(reading)
    user_columns = options.pop("columns", None) or {}
    for spelling in user_columns:
        if spelling not in spellings:
            raise AltiError(
                f"This method has no column for {spelling!r}. Its roles are {', '.join(spellings)}."
            )
    chosen = {spellings[spelling]: column for spelling, column in user_columns.items()}
    named = [column for column in chosen.values() if column]
    if len(set(named)) < len(named):
        raise AltiError("One column is named for two roles. Give each role a column of its own.")

    columns: dict[str, str] = {}
    for role in roles:
        user_column = chosen.get(role.name)
        if user_column:
            columns[user_column] = role.name
        elif role.name not in chosen:
            columns |= {column: role.name for column in role.columns if column not in named}
        is_needed = role.required or role is roles[0]
        if is_needed and role.name not in columns.values():
            raise AltiError(f"The {role.name} needs a column. Name it with --{role.name}-column.")
    return FileLayout(
        columns,
        required=[role.name for role in roles if role.required or chosen.get(role.name)],
        roles=roles,
        declined=[name for name, column in chosen.items() if not column],
        **options,
    )
