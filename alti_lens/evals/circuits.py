"""The circuit test: do a method's top edges keep the model's behaviour?

From Mueller et al. (2025), "MIB: A Mechanistic Interpretability Benchmark".

1. Score every edge on the even rows of a task.
2. For ten sizes from 0.1% of the edges to all, keep the top edges and patch the others with their
   values on the corrupted prompts. Measure this circuit's faithfulness on the odd rows.
3. Report the area between the faithfulness curve and 1, on a linear and on a logarithmic axis.
"""

import time
from dataclasses import replace
from functools import partial
from typing import Unpack

import torch

from ..api.circuit import circuit
from ..api.evaluate_circuit import evaluate_circuit
from ..equations.circuits import faithfulness
from ..errors import AltiError, check_count
from ..host.adapters import adapt, load_if_lazy
from ..methods import registry
from ..results.circuit_test import MIB_FRACTIONS, CircuitTest
from ..tables import roles
from . import circuit_tasks, datasets, samples, statistics
from .scoreboard import MethodChoices, Table, choose_methods, score_row

_WITHOUT_CORRUPTED = "secants-without-counterfactual"
_DEFAULT = ("secants", "eap-ig", "attribution-patching", "routes")
_ROWS = 32


def circuits(
    model: samples.ModelOrLoader,
    data: datasets.Data = None,
    *,
    methods: MethodChoices = None,
    limit: int | None = None,
    skip_unequal: bool = False,
    progress: bool = True,
    **reading: Unpack[roles.ReadOptions],
) -> Table:
    """Score edges on a task's even rows, and test the circuits of each size on its odd rows.

    Args:
        model: a decoder, or a function that loads one once the data has been checked.
        data: a file or folder with the columns of `alti-lens circuit`, or those of Hanna et al.'s
            IOI and greater-than. By default a generated task of agreement.
        methods: those of `al.circuit` that score all edges, or secants-without-counterfactual.
        limit: the number of rows to score on, and again to test on. By default 32.
        skip_unequal: leave out and count the pairs whose prompts differ in length.
        progress: report the role of each column, and show a progress bar.
        reading: `columns`, `format` and the other options of `al.run` for reading a file.

    Returns:
        A `Table`, whose `log_area` and `cmd` are distances from a faithfulness of 1.

    Raises:
        AltiError: for data that cannot be read, or a model that has no graph of heads.

    >>> al.evals.circuits(al.load("gpt2"), methods="best", limit=2).measures
    ('log_area', 'cmd', 'seconds')
    """
    known = [name for name in registry.methods("edges") if name != "activation-patching"]
    methods = choose_methods(methods, [*known, _WITHOUT_CORRUPTED], _DEFAULT, "secants")
    if limit is None:
        limit = _ROWS
    check_count("limit", limit)
    files = {}
    if data is not None:
        for path in datasets.locate(data, ["circuits"], ["csv", "tsv", "jsonl"]):
            files[path.stem] = circuit_tasks.read(path, 2 * limit, progress, reading)
    model = load_if_lazy(model)
    host = adapt(model)
    if data is None:
        files["agreement"] = circuit_tasks.agreement(host.vocabulary, 2 * limit)
    tasks = {
        task: circuit_tasks.pairs(host.vocabulary, file, skip_unequal)
        for task, file in files.items()
    }
    table = []
    for task, pairs in tasks.items():
        if len(pairs.clean) < 2:
            raise AltiError(f"{task} needs two rows at least: one to score on, and one to test on.")
        even, odd = pairs.every_other(0), pairs.every_other(1)
        skipped = {}
        if pairs.unequal:
            skipped["the prompts differ in length"] = pairs.unequal
        for name in methods:
            method, corrupted = name, even.corrupted
            if name == _WITHOUT_CORRUPTED:
                method, corrupted = "secants", None
            start = time.perf_counter()
            graph = circuit(
                model, even.clean, corrupted, method=method, progress=progress, **even.objective
            )
            seconds = time.perf_counter() - start
            # Given MIB's sizes in their usual order, the test would also run a second curve, for
            # MIB's CPR. Passing them in reverse saves that work.
            options = {"fractions": MIB_FRACTIONS[::-1], "progress": progress, **odd.objective}
            test = evaluate_circuit(model, graph, odd.clean, odd.corrupted, **options)
            estimates = _areas(test, task) | {"seconds": statistics.Estimate(seconds)}
            curve = test.faithfulness.flip(0).tolist()
            table.append(score_row(name, task, estimates, len(odd.clean), skipped, curve=curve))
    notes = [
        "Lower is better. CMD is the area between the faithfulness and 1, over the part of the "
        "edges kept. The log area is the mean distance over the logarithm of that part."
    ]
    return Table("Circuits", host.name, ("log_area", "cmd", "seconds"), table, [], notes)


def _areas(test: CircuitTest, task: str) -> dict[str, statistics.Estimate]:
    """Return a test's areas, with intervals from resampling its rows. Its sizes are in reverse."""
    assert test._objective_rows is not None

    def area(name: str, rows: statistics.Array) -> float:
        objectives = torch.from_numpy(rows).T
        curve = faithfulness(objectives[2:], whole=objectives[0], empty=objectives[1]).flip(0)
        return getattr(replace(test, fractions=MIB_FRACTIONS, faithfulness=curve), name)

    rows = test._objective_rows.T.numpy()
    names = "log_area", "cmd"
    return {name: statistics.bootstrap(partial(area, name), rows, seed=task) for name in names}
