"""Choose the roles of a run's columns, and its method. Both depend on the model."""

import pyarrow as pa

from ..api import default_method_name
from ..errors import AltiError, check_choice
from ..host.adapters import Host
from ..methods import choice, registry
from ..tables import cells
from ..text import chats
from .source import ShardedRows


def settle_inputs(host: Host, rows: ShardedRows) -> None:
    """Add the roles that only some models read.

    A column `pair` is the second text for a task head, and a column `image` holds paths for a model
    that sees images. For any other model they are carried along.
    """
    first_shard = rows.records(0)
    shows_images = any(chats.images_of(cells.chat(record)) for record in first_shard)
    is_read = {
        "image": host.setting("vision_config") and not shows_images,
        "pair": not host.task.has_vocabulary,
    }
    for role in ("image", "pair"):
        if role in rows.roles or not is_read[role]:
            continue
        if rows.types.get(role) == pa.string():
            rows.roles.append(role)
            rows.layout.found.taken[role] = role
        else:
            rows.layout.refuse_doubts([role], first_shard)
    if "image" in rows.roles:
        host.vocabulary.require_vision()
    if "pair" in rows.roles and not host.vocabulary.conventions.reads_pairs:
        raise AltiError(f"{host.name} reads one text, not a pair. Join the two in one column.")


def method_for(host: Host, method: str | None, rows: ShardedRows, has_objective: bool) -> str:
    """Return the method to run: the one that was named, or one that fits the model and columns.

    `has_objective` says whether the caller passed `direction=`, `metric=` or `at=`.
    """
    has_answer = bool({"answer", "incorrect"} & rows.types.keys())
    has_target = "target" in rows.types
    if method:
        method = check_choice("method", method, ("best", *registry.for_commands()))
    else:
        method = "alti-logit" if has_objective else None
    if has_objective and method in ("alti", "alti-plus", "cite"):
        raise AltiError(f"{method} takes no direction=, metric= or at=. Leave them or it out.")
    if has_target and not host.task.has_vocabulary and "target" in rows.layout.required:
        raise AltiError(
            "This model generates no target. For the second text of a pair, use --pair-column."
        )
    if method == "best":
        return choice.best_for_tokens(host)
    if method:
        return method

    if has_answer and has_target:
        raise AltiError("The input has both answers and targets. Choose with --method.")
    if has_target and host.kind != "encoder":
        targets = set(rows.shard(0)["target"].to_pylist())
        if rows.rows > 1 and targets <= {"0", "1", "-1"}:
            raise AltiError(
                "The column 'target' holds labels, not text to force. Rename it, or give --method "
                "alti-plus if they are text."
            )
    expects_reply = ("text", "chat") in rows.forms or "image" in rows.roles
    generates = (has_target or expects_reply) and host.kind != "encoder"
    return default_method_name(host, has_answer, generates, "pair" in rows.roles)


def unread(method: str) -> tuple[str, ...]:
    """Return the roles that a method has no use for."""
    by_method = {"alti": (*cells.ANSWERS, "target"), "alti-plus": cells.ANSWERS, "cite": ()}
    return by_method.get(method, ("target",))


def refuse_doubts(host: Host, rows: ShardedRows, method: str, is_default: bool) -> None:
    """Refuse to explain the model's own output if a column may hold the intended output."""
    first_shard = rows.records(0)
    chat_by_row = [cells.chat(record) for record in first_shard]
    has_replies = all(chat and chat[-1].get("role") == "assistant" for chat in chat_by_row)
    # A classifier's label is carried along, and its own prediction is explained.
    if has_replies or not host.task.has_vocabulary:
        return
    if method == "cite":
        rows.layout.refuse_doubts(["answer"] if any(chat_by_row) else rows.roles, first_shard)
    elif method == "alti-plus":
        rows.layout.refuse_doubts(["target"], first_shard, unread=["answer"])
        if is_default and host.kind == "decoder" and "target" not in rows.types:
            rows.layout.refuse_doubts(cells.ANSWERS, first_shard)
    elif method != "alti" or is_default:
        rows.layout.refuse_doubts(cells.ANSWERS, first_shard, unread=["target"])
