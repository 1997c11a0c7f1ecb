"""Do a method's top edges keep the model's behaviour? (Mueller et al. 2025)"""

import time
from dataclasses import replace
from typing import Any, Unpack

from ..api.circuit import circuit
from ..api.evaluate_circuit import evaluate_circuit
from ..errors import AltiError
from ..host.adapters import adapt, loaded
from ..methods import registry
from ..results.circuit_test import MIB_FRACTIONS
from ..tables import roles
from . import circuit_tasks, datasets, statistics
from .scoreboard import Table, chosen, score_row

_ALONE = "secants-without-counterfactual"
_DEFAULT = ("secants", "eap-ig", "attribution-patching", "routes")
_ROWS = 32


def circuits(
    model: Any,
    data: datasets.Data = None,
    *,
    methods: Any = None,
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
        limit: so many rows to score on, and as many to test on. By default 32.
        skip_unequal: leave out and count the pairs whose prompts differ in length.
        progress: say which column was taken for what, and show a bar.
        reading: `columns`, `format` and the other options of `al.run` for reading a file.

    Returns:
        A `Table`, whose `log_area` and `cmd` are distances from a faithfulness of 1.

    Raises:
        AltiError: for data that cannot be read, or a model that has no graph of heads.

    >>> al.evals.circuits(al.load("gpt2"), methods="best", limit=2).measures
    ('log_area', 'cmd', 'seconds')
    """
    known = [*(name for name in registry.methods("edges") if name != "activation-patching"), _ALONE]
    methods, limit = chosen(methods, known, _DEFAULT, "secants"), _ROWS if limit is None else limit
    paths = [] if data is None else datasets.locate(data, ["circuits"], ["csv", "tsv", "jsonl"])
    files = {path.stem: circuit_tasks.read(path, 2 * limit, progress, reading) for path in paths}
    model, table = loaded(model), []
    host = adapt(model)
    if data is None:
        files["agreement"] = circuit_tasks.agreement(host.vocabulary, 2 * limit)
    tasks = {
        task: circuit_tasks.pairs(host.vocabulary, file, skip_unequal)
        for task, file in files.items()
    }
    for task, pairs in tasks.items():
        if len(pairs.clean) < 2:
            raise AltiError(f"{task} needs two rows at least: one to score on, and one to test on.")
        even, odd = pairs.every_other(0), pairs.every_other(1)
        skipped = {"the prompts differ in length": pairs.unequal} if pairs.unequal else {}
        for name in methods:
            method, twins = ("secants", None) if name == _ALONE else (name, even.corrupted)
            start = time.perf_counter()
            graph = circuit(
                model, even.clean, twins, method=method, progress=progress, **even.objective
            )
            seconds = time.perf_counter() - start
            # With its ten sizes in reverse, the test makes no second curve for MIB's CPR.
            how = {"fractions": MIB_FRACTIONS[::-1], "progress": progress, **odd.objective}
            test = evaluate_circuit(model, graph, odd.clean, odd.corrupted, **how)
            test = replace(test, fractions=MIB_FRACTIONS, faithfulness=test.faithfulness.flip(0))
            found: Any = {"log_area": test.log_area, "cmd": test.cmd, "seconds": seconds}
            estimates = {measure: statistics.Estimate(value) for measure, value in found.items()}
            table.append(
                score_row(
                    name, task, estimates, len(odd.clean), skipped, curve=test.faithfulness.tolist()
                )
            )
    notes = [
        "Lower is better. CMD is the area between the faithfulness and 1, over the part of the "
        "edges kept. The log area is the mean distance over the logarithm of that part."
    ]
    return Table("Circuits", host.name, ("log_area", "cmd", "seconds"), table, [], notes)
