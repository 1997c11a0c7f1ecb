"""Reword the library's advice for the command line: `pos=` becomes `--pos`."""

import re

# Python's names for what the commands also take.
_FLAGS = {
    **{name: name for name in ("answer", "incorrect", "target", "pos", "method", "sources")},
    **{name: name for name in ("paper", "verbatim", "dtype", "device", "revision", "prefix")},
    **{name: name for name in ("trials", "threshold", "ablate", "steps", "limit", "rows")},
    "patching": "patching",
    "max_new_tokens": "max-new-tokens",
    "source_language": "source-language",
    "target_language": "target-language",
    "chat_options": "chat-options",
    "batch_tokens": "batch-tokens",
    "shard_rows": "shard-rows",
    "prepend_bos": "bos",
}
_PHRASES = {
    'chat_options={"enable_thinking": False}': """--chat-options '{"enable_thinking": false}'""",
    'Give ("question", "context")': "Give the context with --pair",
    " (in Python, columns=)": "",
    "al.alti_plus(model, source, target)": "--method alti-plus",
    "al.alti_plus(model, source).share(passage)": "alti-lens explain --method alti-plus",
    "al.alti_logit(model, text)": "--method alti-logit",
    "al.alti(model, text)": "--method alti",
    "al.alti(model, ...)": "--method alti",
    "al.alti_plus": "--method alti-plus",
    "pos=[...]": "--pos",
}
_QUOTED = r"""(?<![\w=])(?:'[^']*'|"[^"]*")"""  # The user's own text, which stays as it is.
_VALUE = r"""(?:True|'([\w.-]+)'|"([\w.-]+)"|(-?\d+))?"""
_ARGUMENT = re.compile(rf"{_QUOTED}|(?<![\w-])({'|'.join(_FLAGS)})\b(={_VALUE})?")


def with_flags(message: str) -> str:
    """Give a message with flags in the place of Python's arguments and calls."""
    for python, command in _PHRASES.items():
        message = message.replace(python, command)

    def reworded(hit: re.Match[str]) -> str:
        name, is_argument, *values = hit.groups()
        if name is None or not (is_argument or "_" in name):
            return hit[0]
        return " ".join([f"--{_FLAGS[name]}", *filter(None, values)])

    return _ARGUMENT.sub(reworded, message)
