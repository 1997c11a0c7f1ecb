"""Do a method's top edges keep the model's behaviour? (Mueller et al. 2025)"""

import time
from dataclasses import replace
from typing import Any

from ..api.circuit import METHODS, circuit
from ..api.evaluate_circuit import evaluate_circuit
from ..errors import AltiError
from ..host.adapters import adapt, loaded
from ..results.circuit_test import MIB_FRACTIONS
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
    progress: bool = True,
) -> Table:
    """Score edges on a task's even rows, and test the circuits of each size on its odd rows.

    Args:
        model: a decoder, or a function that loads one once the data has been checked.
        data: a file or folder with the columns of `alti-lens circuit`, or those of Hanna et al.'s
            IOI and greater-than. By default a generated task of agreement.
        methods: those of `al.circuit` that score all edges, or secants-without-counterfactual.
        limit: so many rows to score on, and as many to test on. By default 32.
        progress: show a bar for work that takes a while.

    Returns:
        A `Table`, whose `log_area` and `cmd` are distances from a faithfulness of 1.

    Raises:
        AltiError: for data that cannot be read, or a model that has no graph of heads.

    >>> al.evals.circuits(al.load("gpt2"), methods="best", limit=2).measures
    ('log_area', 'cmd', 'seconds')
    """
    known = [*(name for name in METHODS if name != "activation-patching"), _ALONE]
    methods, limit = chosen(methods, known, _DEFAULT, "secants"), _ROWS if limit is None else limit
    tasks = {}
    for path in (
        [] if data is None else datasets.locate(data, ["circuits"], ["csv", "tsv", "jsonl"])
    ):
        tasks[path.stem] = circuit_tasks.read(path, limit=2 * limit)
    model, table = loaded(model), []
    host = adapt(model)
    if data is None:
        tasks["agreement"] = circuit_tasks.agreement(host.vocabulary, 2 * limit)
    for task, records in tasks.items():
        if len(records) < 2:
            raise AltiError(f"{task} needs two rows at least: one to score on, and one to test on.")
        even, odd = (circuit_tasks.pairs(host.vocabulary, records[k::2]) for k in (0, 1))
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
                    name, task, estimates, len(odd.clean), {}, curve=test.faithfulness.tolist()
                )
            )
    notes = [
        "Lower is better. CMD is the area between the faithfulness and 1, over the part of the "
        "edges kept. The log area is the mean distance over the logarithm of that part."
    ]
    return Table("Circuits", host.name, ("log_area", "cmd", "seconds"), table, [], notes)
