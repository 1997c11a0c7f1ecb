"""`al.run`: a data set to a folder of Parquet shards."""

import hashlib
import inspect
import json
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa
from tqdm.auto import tqdm

from ..equations.rollout import Rollout
from ..errors import AltiError, check_choice, check_count
from ..files import PathLike
from ..host.adapters import adapt, loaded
from ..host.structure import weights
from ..methods import registry
from ..tables import cells, roles
from ..text import chats
from . import choices, report, screening, source
from .explainer import Explainer
from .folder import Folder
from .jobs import Settings
from .workers import Worker

_SHARD_ROWS, _PROBED_ROWS = 512, 3
_OLDEST_RESUMED = 3  # Earlier formats have other columns.
_READING = 2  # Counts the changes in what a cell means.


@dataclass(frozen=True)
class Summary:
    """`failed` is None until every worker has finished."""

    out: Path
    rows: int
    failed: int | None


def run(
    model: Any,
    data: Any,
    out: PathLike,
    *,
    method: str | None = None,
    direction: Any = None,
    metric: Any = None,
    at: str | None = None,
    columns: Mapping[str, str | None] | None = None,
    sources: str | None = None,
    prefix: str | None = None,
    embedder: str | None = None,
    threshold: float | None = None,
    matrices: bool = False,
    verbatim: bool = False,
    ids: bool | None = None,
    prepend_bos: bool | None = None,
    paper: bool = False,
    invariant: bool | None = None,
    tokenizer: Any = None,
    chat_options: Mapping[str, Any] | None = None,
    source_language: str | None = None,
    target_language: str | None = None,
    max_new_tokens: int = 128,
    format: str | None = None,
    encoding: str | None = None,
    quotes: bool | None = None,
    sheet: str | None = None,
    header_row: int | None = None,
    key: str | None = None,
    csv: PathLike | None = None,
    shard_rows: int | None = None,
    batch_tokens: int | None = None,
    progress: bool = True,
) -> Summary:
    """Explain every row, into a folder that `pandas.read_parquet(out)` opens. Call again to resume.

    Args:
        model: a model, or a function that loads one once the input has been checked.
        data: a file; a pair of `Path`s of parallel files; a DataFrame, a Dataset, or any iterable
            of strings or dicts.
        out: the folder.
        method: "alti", "alti-logit", "alti-plus", "cite", or any method of `attribute`. By default
            what fits the model and columns, which is never "cite".
        direction: as in `alti_logit`.
        metric: as in `alti_logit`.
        at: as in `alti_logit`.
        columns: your names for text (or source), pair, answer, incorrect and target; or for "cite",
            question, context, system and answer. With "label", that column's 1 for a
            hallucination and 0 otherwise choose the threshold. Rows may be left unlabelled.
            "image" is the path of a picture that the text asks about. None says that no column
            plays a role.
        sources: what "cite" cites: "sentences" by default, "paragraphs", "passages" or "messages".
            A picture is cited in "regions" by default, and otherwise whole.
        prefix: an instruction to put before each source. It is no part of the source's share.
        embedder: a cross-lingual sentence-transformers model, whose similarity joins `suspicion`.
        threshold: the column `flagged` is true from this `suspicion` up; for a decoder-only
            model, from this `hallucination` up. It may change when a run is called again.
        matrices: store the matrices too, not only the scores.
        verbatim: add or move no space between a text and its answer, and take integers as ids.
        ids: whether whole numbers in answers are token ids, or digits.
        prepend_bos: for a decoder's text; by default what the model does.
        paper: give the authors' numbers, as in `alti_logit`.
        invariant: as in `alti_logit`.
        tokenizer: for a model that does not hold its own.
        chat_options: what the chat template takes, such as `{"enable_thinking": False}`.
        source_language: the source's tag, for a model that reads many languages.
        target_language: the language tag, for a model that translates into many.
        max_new_tokens: the longest output that the model may generate.
        format: the file's, where its name does not show it.
        encoding: the file's, where it is not Unicode or Windows-1252.
        quotes: whether quotes wrap cells.
        sheet: the one to read of an xlsx file.
        header_row: the header's line, where titles above it could be rows.
        key: the key of a JSON object that holds the rows, where several may.
        csv: also export the finished table to this file.
        shard_rows: rows in each shard, the most that an interruption loses. By default 512.
        batch_tokens: the most tokens, padding included, in one forward pass.
        progress: say which column was taken for what, and show a bar.

    Returns:
        The folder `out`, the number of `rows`, and how many of them `failed`.

    Raises:
        AltiError: if the input can be read in two ways, or `out` holds another run. A row that
            fails raises nothing: its reason is in the column `error`.

    >>> al.run(al.load("gpt2"), ["The keys", "The dog"], "results", progress=False).failed
    0
    """
    folder, worker = Folder(out), Worker.from_environment()
    before = folder.manifest()
    if before and before["format"] < _OLDEST_RESUMED:
        raise AltiError(
            f"{folder.path} was begun by an older release, whose numbers have changed since, so it "
            "cannot be resumed. Its rows still open with pandas.read_parquet. Use a new folder."
        )
    if shard_rows is not None:
        check_count("shard_rows", shard_rows)
    shard_rows = shard_rows or (before["shard_rows"] if before else _SHARD_ROWS)
    if worker.count > 1 and isinstance(data, str | Path) and str(data) == "-":
        raise AltiError("Several workers cannot share standard input. Give them a file.")
    if csv is not None:
        _check_export(Path(csv).expanduser().resolve(), folder, data)
    has_labels = bool((columns or {}).get("label"))
    screens = has_labels or any(x is not None for x in (prefix, embedder, threshold))
    if (
        screens
        and check_choice("method", method or "alti-plus", ("best", *registry.for_commands()))
        != "alti-plus"
    ):
        raise AltiError(
            "A prefix, embedder, threshold or label is for the method alti-plus. Leave it or "
            "the method out."
        )
    method = "alti-plus" if screens else method
    if sources is not None and method != "cite":
        raise AltiError("The sources are for the method cite. Choose it, or leave them out.")
    layout = roles.layout(
        roles.CITE if method == "cite" else roles.RUN,
        columns=columns,
        verbatim=verbatim,
        ids=ids,
        key=key,
        format=format,
        encoding=encoding,
        quotes=quotes,
        sheet=sheet,
        header_row=header_row,
    )

    with closing(source.ShardedRows(data, layout, shard_rows)) as rows, folder.claim(worker):
        described = {
            "input": {"fingerprint": rows.fingerprint, "rows": rows.rows},
            "shard_rows": shard_rows,
        }
        if before:
            folder.require_same(before, described)
        if (
            method == "cite"
            and not {"context", "image"} & rows.types.keys()
            and layout.took("question")
        ):
            raise layout.missing("context", list(rows.types), "The input")
        screening.check(threshold, rows)
        host = adapt(loaded(model), tokenizer)
        choices.settle_inputs(host, rows)
        is_default = method is None
        has_objective = any(x is not None for x in (direction, metric, at))
        method = choices.method_for(host, method, rows, has_objective)
        is_function = direction is not None or not isinstance(metric, str | None)
        if not is_function:
            choices.refuse_doubts(host, rows, method, is_default)
        settings = Settings(
            method=method,
            prepend_bos=prepend_bos,
            verbatim=verbatim,
            ids=ids,
            matrices=matrices,
            paper=paper,
            invariant=invariant,
            target_language=target_language,
            max_new_tokens=max_new_tokens,
            source_language=source_language,
            chat_options=chat_options,
            at=at,
            metric="function" if is_function else metric,
            sources=sources,
            prefix=prefix,
            embedder=embedder,
        )
        if isinstance(metric, list | tuple) and len(metric) != rows.rows:
            raise AltiError(f"There are {len(metric)} metrics for {rows.rows} rows. Give one each.")
        aim = direction, metric, at, rows.rows
        beside = Path(data).expanduser().parent if isinstance(data, str | Path) else None
        reader = cells.Reader(host.vocabulary, verbatim)
        if method not in ("alti", "alti-plus", "cite"):
            reader = cells.Reader.of(
                host.vocabulary, layout, rows.tasks(0), host.task.has_vocabulary
            )
        explainer = Explainer(host, settings, batch_tokens, aim, reader, beside)
        identity: dict[str, Any] = _identity(explainer, rows) | described
        if _is_read_anew(rows, settings, reader):
            identity["reading"] = _READING
        if host.tower:
            identity["images"] = _images(rows, beside)
        folder.begin(identity)
        if progress and worker.rank == 0:
            layout.announce("the input", choices.unread(method))
        mine = [k for k in range(worker.rank, len(rows), worker.count) if not folder.has(k)]
        total = sum(min(shard_rows, rows.rows - k * shard_rows) for k in mine)
        name = f"worker {worker.rank}" if worker.count > 1 else None
        with tqdm(total=total, desc=name, unit="row", smoothing=0.05, disable=not progress) as bar:
            for index in mine:
                folder.write(index, _explained(explainer, rows, index, bar.update))

        with folder.gate():
            if not all(map(folder.has, range(len(rows)))):
                return Summary(folder.path, rows.rows, None)
            folder.remove_drafts()
            flags = {}
            if "flagged" in explainer.columns:
                flags = screening.flag(folder, len(rows), threshold, has_labels)
            failed = report.summarise(folder, len(rows), method, host.name, host.vocabulary, flags)[
                "failed"
            ]
            if csv is not None:
                report.export_csv(folder, len(rows), csv)
    return Summary(folder.path, rows.rows, failed)


def _identity(explainer: Explainer, rows: source.ShardedRows) -> dict[str, Any]:
    """Describe the settings, and the model by all its weights and its results on the first rows."""
    host, first = explainer.request.host, rows.tasks(0)[:_PROBED_ROWS]
    about = asdict(explainer.info)
    for name in ("derived", "invariant", "paper", "bos_token"):
        del about[name]
    if explainer.info.rollout == Rollout() or not explainer.method.chains_layers:
        del about["rollout"]  # It changes none of this run's numbers.
    has_classes = host.task.has_classes and host.task.reads_whole_text
    about["weights"] = weights.digest(
        host.model, host.inner, unused="" if has_classes else "pooler"
    )
    settings = vars(explainer.settings) | {"invariant": explainer.invariant}
    settings = json.loads(json.dumps(settings, default=_as_json))
    probe = explainer.probe(first)
    settings["signature"] = explainer.signature()
    return {"model": about, "probe": probe, "settings": settings}


def _as_json(option: Any) -> Any:
    """Describe a chat option that is no JSON, such as a date or a function that is a tool."""
    if callable(option) and hasattr(option, "__name__"):
        return [option.__name__, str(inspect.signature(option)), option.__doc__]
    return dict(option) if isinstance(option, Mapping) else str(option)


def _images(rows: source.ShardedRows, beside: Path | None) -> str:
    """Hash the image files that the rows name, since they are input too."""
    digest = hashlib.sha256()
    for index in range(len(rows)):
        for record in rows.tasks(index):
            paths = chats.images_of(cells.chat(record))
            with suppress(AltiError):  # An image that cannot be read is its row's error.
                paths.append(cells.image(record.values.get("image"), beside))
            for path in paths:
                with suppress(OSError, ValueError):
                    file = Path(str(path)).expanduser()
                    digest.update(file.read_bytes() if file.is_file() else b"")
    return digest.hexdigest()


def _is_read_anew(rows: source.ShardedRows, settings: Settings, reader: cells.Reader) -> bool:
    """Tell whether earlier releases read these rows in another way, so that no run mixes both."""
    reads_answers = settings.method not in ("alti", "alti-plus", "cite")
    has_new_cells = bool({("incorrect", "blank"), ("text", "chat")} & rows.forms or reader.id_roles)
    return (rows.has_trailing_space and not settings.verbatim) or (reads_answers and has_new_cells)


def _explained(
    explainer: Explainer, rows: source.ShardedRows, index: int, advance: Callable[[int], Any]
) -> pa.Table:
    given = rows.shard(index)
    played = [role for role in rows.roles if role in given.column_names]
    first = index * rows.shard_rows
    results = explainer.explain(rows.tasks(index), advance)
    columns = {"row": pa.array(range(first, first + len(given)), pa.int64())}
    columns |= {role: given[role] for role in played}
    columns |= {name: results[name] for name in results.column_names}
    for name in given.drop_columns([*played, source.FORMS]).column_names:
        free = name
        while free.casefold() in map(str.casefold, columns):  # DuckDB ignores case.
            free = f"input_{free}"
        columns[free] = given[name]
    return pa.table(columns)


def _check_export(path: Path, folder: Folder, data: Any) -> None:
    inputs = data if isinstance(data, tuple) else (data,)
    if any(
        isinstance(p, str | Path) and len(str(p)) < 4096 and Path(p).resolve() == path
        for p in inputs
    ):
        raise AltiError(f"The CSV export would replace the input {path}. Give it another name.")
    if folder.path.resolve() in path.parents:
        raise AltiError("The CSV export must lie outside the output folder, which is one table.")
    if not path.parent.is_dir():
        raise AltiError(
            f"The folder {path.parent} for the CSV export does not exist. Make it first."
        )
