"""`al.run`: explain a data set, and write the results to a folder of Parquet shards.

1. Read and check the whole input (source.py), before the model is loaded.
2. Choose the method and the columns' roles (choices.py).
3. Write the manifest, or check that it matches the run that is being resumed (folder.py).
4. Explain this worker's missing shards (explainer.py).
5. Once all shards exist, flag the rows (screening.py) and write the report (report.py).
"""

from __future__ import annotations

import hashlib
import inspect
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import pyarrow as pa
from tqdm.auto import tqdm

from ..equations.rollout import Rollout
from ..errors import AltiError, check_choice, check_count
from ..files import PathLike
from ..host.adapters import adapt, load_if_lazy
from ..host.structure import weights
from ..methods import registry
from ..tables import cells, roles
from ..text import chats
from ..trace import Metric
from . import choices, report, screening, source
from .explainer import Explainer
from .folder import Folder
from .jobs import Settings
from .workers import Worker

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

_SHARD_ROWS, _PROBED_ROWS = 512, 3
_OLDEST_RESUMED = 3  # Earlier formats have other columns.
_READING = 2  # A version number, raised whenever the way in which cells are read changes.


RowMetrics = str | Metric | Sequence[str | Metric | None]  # one for all rows, or one for each


@dataclass(frozen=True)
class Summary:
    """What `run` returns. `failed` is None until every worker has finished."""

    out: Path
    rows: int
    failed: int | None


def run(
    model: object,
    data: PathLike | Iterable[object],
    out: PathLike,
    *,
    method: str | None = None,
    direction: ArrayLike | None = None,
    metric: RowMetrics | None = None,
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
    tokenizer: object = None,
    chat_options: Mapping[str, object] | None = None,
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
    """Explain every row of a data set, and write the results to a folder of Parquet files.

    Open the folder with `pandas.read_parquet(out)`. To resume a run that was interrupted, make the
    same call again.

    Args:
        model: a model, or a function that loads one. The function is called only after the input
            has been checked.
        data: a file's path, a tuple of two `Path`s of parallel files, a DataFrame, a Dataset, or
            any iterable of strings or dicts.
        out: the output folder.
        method: "alti", "alti-logit", "alti-plus", "cite", or any method of `attribute`. The default
            depends on the model and the columns, and is never "cite".
        direction: a vector along which to read the activation, as in `alti_logit`.
        metric: "logprob", or a function of the activation, as in `alti_logit`.
        at: the hook point at which the objective is read, as in `alti_logit`.
        columns: a dict from roles to your column names, or to None if no column plays the role.
            The roles are "text" (or "source"), "pair", "answer", "incorrect" and "target". For
            "cite" they are "question", "context", "system" and "answer". An "image" column holds
            the path of an image that the text asks about. A "label" column chooses the threshold:
            it holds 1 for a hallucination and 0 otherwise, and may have blanks.
        sources: the units that "cite" cites: "sentences" (the default), "paragraphs", "passages" or
            "messages". An image is cited in "regions" by default, and otherwise whole.
        prefix: an instruction to put before each source. It does not count in the source's share.
        embedder: a cross-lingual sentence-transformers model. Its similarity between source and
            target becomes a part of the column `suspicion`.
        threshold: the column `flagged` is true where `suspicion` reaches this value. A decoder-only
            model uses `hallucination` instead. You may change it when you call a run again.
        matrices: store the matrices too, not only the scores.
        verbatim: do not add or move a space between a text and its answer, and read integers as
            token ids.
        ids: True if whole numbers in answers are token ids, and False if they are digits.
        prepend_bos: whether to put a BOS before a decoder's text. By default, as the model does.
        paper: follow the papers' conventions, as in `alti_logit`.
        invariant: as in `alti_logit`.
        tokenizer: the tokenizer, for a model that does not hold its own.
        chat_options: arguments for the chat template, such as `{"enable_thinking": False}`.
        source_language: the source's language tag, for a model that reads many languages.
        target_language: the target's language tag, for a model that translates into many.
        max_new_tokens: the longest output that the model may generate.
        format: the file's format, if its name does not show it.
        encoding: the file's encoding, if it is neither Unicode nor Windows-1252.
        quotes: whether the cells of a CSV or TSV file are wrapped in quotes.
        sheet: the sheet to read from an xlsx file.
        header_row: the line of the header, if titles above it could be mistaken for rows.
        key: the key under which a JSON object holds the rows, if several keys could.
        csv: also export the finished table to this file.
        shard_rows: the number of rows in each shard, which is the most that an interruption loses.
            By default 512.
        batch_tokens: the most tokens, padding included, in one forward pass.
        progress: report which column was taken for which role, and show a progress bar.

    Returns:
        A summary with the folder `out`, the number of `rows`, and how many of them `failed`.

    Raises:
        AltiError: if the input can be read in two ways, or `out` holds another run. A row that
            fails raises nothing: its reason is in the column `error`.

    >>> al.run(al.load("gpt2"), ["The keys", "The dog"], "results", progress=False).failed
    0
    """
    folder, worker = Folder(out), Worker.from_environment()
    stored_manifest = folder.manifest()
    if stored_manifest and stored_manifest["format"] < _OLDEST_RESUMED:
        raise AltiError(
            f"{folder.path} was begun by an older release, whose numbers have changed since, so it "
            "cannot be resumed. Its rows still open with pandas.read_parquet. Use a new folder."
        )
    if shard_rows is not None:
        check_count("shard_rows", shard_rows)
    elif stored_manifest:
        shard_rows = int(stored_manifest["shard_rows"])
    else:
        shard_rows = _SHARD_ROWS
    if worker.count > 1 and isinstance(data, str | Path) and str(data) == "-":
        raise AltiError("Several workers cannot share standard input. Give them a file.")
    if csv is not None:
        _check_export(Path(csv).expanduser().resolve(), folder, data)
    has_labels = bool((columns or {}).get("label"))
    if has_labels or any(option is not None for option in (prefix, embedder, threshold)):
        method = _screening_method(method)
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
        input_manifest = {
            "input": {"fingerprint": rows.fingerprint, "rows": rows.rows},
            "shard_rows": shard_rows,
        }
        if stored_manifest:
            folder.require_same(stored_manifest, input_manifest)
        has_context = "context" in rows.types or "image" in rows.types
        if method == "cite" and layout.took("question") and not has_context:
            raise layout.missing("context", list(rows.types), "The input")
        screening.check(threshold, rows)
        host = adapt(load_if_lazy(model), tokenizer)
        choices.settle_inputs(host, rows)
        is_default = method is None
        has_objective = any(option is not None for option in (direction, metric, at))
        method = choices.method_for(host, method, rows, has_objective)
        if direction is not None or not isinstance(metric, str | None):
            metric_name: str | None = "function"
        else:
            metric_name = metric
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
            metric=metric_name,
            sources=sources,
            prefix=prefix,
            embedder=embedder,
        )
        if isinstance(metric, list | tuple) and len(metric) != rows.rows:
            raise AltiError(f"There are {len(metric)} metrics for {rows.rows} rows. Give one each.")
        input_folder = None
        if isinstance(data, str | Path):
            input_folder = Path(data).expanduser().parent
        reader = cells.Reader(host.vocabulary, verbatim)
        if method not in ("alti", "alti-plus", "cite"):
            reader = cells.Reader.of(
                host.vocabulary, layout, rows.tasks(0), host.task.has_vocabulary
            )
        explainer = Explainer(
            host,
            settings,
            reader,
            direction=direction,
            metric=metric,
            n_rows=rows.rows,
            batch_tokens=batch_tokens,
            input_folder=input_folder,
        )
        identity = _identity(explainer, rows) | input_manifest
        if _is_read_anew(rows, settings, reader):
            identity["reading"] = _READING
        if host.tower:
            identity["images"] = _images_digest(rows, input_folder)
        if folder.begin(identity) < 4:  # New shards must have the columns of the stored ones.
            explainer.columns.pop("centred_logit", None)
        if progress and worker.rank == 0:
            layout.announce("the input", choices.unread(method))
        _write_missing_shards(explainer, rows, folder, worker, progress)

        with folder.gate():
            if not all(map(folder.has, range(len(rows)))):
                return Summary(folder.path, rows.rows, None)
            folder.remove_drafts()
            flags = {}
            if "flagged" in explainer.columns:
                flags = screening.flag(folder, len(rows), threshold, has_labels)
            failed = report.summarise(folder, len(rows), explainer, flags)
            if csv is not None:
                report.export_csv(folder, len(rows), csv)
    return Summary(folder.path, rows.rows, failed)


def _screening_method(method: str | None) -> str:
    """Return "alti-plus", which is the only method that screens, or refuse another one."""
    if method and check_choice("method", method, ("best", *registry.for_commands())) != "alti-plus":
        raise AltiError(
            "A prefix, embedder, threshold or label is for the method alti-plus. Leave it or "
            "the method out."
        )
    return "alti-plus"


def _identity(explainer: Explainer, rows: source.ShardedRows) -> dict[str, object]:
    """Describe the settings, and the model by all its weights and its results on the first rows."""
    host = explainer.request.host
    model_info = asdict(explainer.info)
    for name in ("derived", "invariant", "paper", "bos_token"):
        del model_info[name]
    if explainer.info.rollout == Rollout() or not explainer.method.chains_layers:
        del model_info["rollout"]  # It changes none of this run's numbers.
    has_classes = host.task.has_classes and host.task.reads_whole_text
    model_info["weights"] = weights.digest(
        host.model, host.inner, unused="" if has_classes else "pooler"
    )
    settings = vars(explainer.settings) | {"invariant": explainer.invariant}
    settings = json.loads(json.dumps(settings, default=_as_json))
    probe = explainer.probe(rows.tasks(0)[:_PROBED_ROWS])
    settings["signature"] = explainer.signature()
    return {"model": model_info, "probe": probe, "settings": settings}


def _as_json(option: object) -> object:
    """Describe a chat option that is no JSON, such as a date or a function that is a tool."""
    if callable(option) and hasattr(option, "__name__"):
        return [option.__name__, str(inspect.signature(option)), option.__doc__]
    return dict(option) if isinstance(option, Mapping) else str(option)


def _images_digest(rows: source.ShardedRows, input_folder: Path | None) -> str:
    """Hash the image files that the rows name, since they are input too."""
    digest = hashlib.sha256()
    for index in range(len(rows)):
        for record in rows.tasks(index):
            paths = chats.images_of(cells.chat(record))
            with suppress(AltiError):  # An image that cannot be read is its row's error.
                paths.append(cells.image(record.values.get("image"), input_folder))
            for path in paths:
                with suppress(OSError, ValueError):
                    file = Path(str(path)).expanduser()
                    if file.is_file():
                        digest.update(file.read_bytes())
    return digest.hexdigest()


def _is_read_anew(rows: source.ShardedRows, settings: Settings, reader: cells.Reader) -> bool:
    """Tell whether earlier releases read these rows in another way, so that no run mixes both."""
    reads_answers = settings.method not in ("alti", "alti-plus", "cite")
    has_new_cells = bool({("incorrect", "blank"), ("text", "chat")} & rows.forms or reader.id_roles)
    return (rows.has_trailing_space and not settings.verbatim) or (reads_answers and has_new_cells)


def _write_missing_shards(
    explainer: Explainer, rows: source.ShardedRows, folder: Folder, worker: Worker, progress: bool
) -> None:
    """Explain and write those of this worker's shards that the folder does not have yet."""
    missing = [k for k in range(worker.rank, len(rows), worker.count) if not folder.has(k)]
    total = sum(min(rows.shard_rows, rows.rows - k * rows.shard_rows) for k in missing)
    name = f"worker {worker.rank}" if worker.count > 1 else None
    with tqdm(total=total, desc=name, unit="row", smoothing=0.05, disable=not progress) as bar:
        for index in missing:
            folder.write(index, _explained_shard(explainer, rows, index, bar.update))


def _explained_shard(
    explainer: Explainer, rows: source.ShardedRows, index: int, advance: Callable[[int], object]
) -> pa.Table:
    """Return a shard's table: row numbers, roles, results, and then the user's other columns."""
    shard = rows.shard(index)
    role_columns = [role for role in rows.roles if role in shard.column_names]
    first = index * rows.shard_rows
    results = explainer.explain(rows.tasks(index), advance)
    columns = {"row": pa.array(range(first, first + len(shard)), pa.int64())}
    columns |= {role: shard[role] for role in role_columns}
    columns |= {name: results[name] for name in results.column_names}
    for name in shard.drop_columns([*role_columns, source.FORMS]).column_names:
        unique_name = name
        while unique_name.casefold() in map(str.casefold, columns):  # DuckDB ignores case.
            unique_name = f"input_{unique_name}"
        columns[unique_name] = shard[name]
    return pa.table(columns)


def _check_export(path: Path, folder: Folder, data: object) -> None:
    """Refuse a CSV export that would overwrite the input, or that cannot be written there."""
    inputs = data if isinstance(data, tuple) else (data,)
    for item in inputs:
        # A tuple may hold prompts, and a long one is no valid path.
        if isinstance(item, str | Path) and len(str(item)) < 4096 and Path(item).resolve() == path:
            raise AltiError(f"The CSV export would replace the input {path}. Give it another name.")
    if folder.path.resolve() in path.parents:
        raise AltiError("The CSV export must lie outside the output folder, which is one table.")
    if not path.parent.is_dir():
        raise AltiError(
            f"The folder {path.parent} for the CSV export does not exist. Make it first."
        )
