"""The benchmark has a case for all that the registry holds."""

from pathlib import Path

from alti_lens.methods import registry


def test_every_function_has_cases(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")
    import functions

    assert functions.CASES.keys() == registry.FUNCTIONS.keys()
