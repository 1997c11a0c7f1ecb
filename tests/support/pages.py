"""Put results on a browser's page, and read back the numbers that it shows."""

import pytest

from alti_lens.views import html


def show(page, *results):
    page.set_content(html.page("".join(result._repr_html_() for result in results)))


def cells(page, name):
    return page.get_by_role("group", name=name, exact=True).locator("span")


def shown(page, name):
    titles = cells(page, name).evaluate_all("cells => cells.map(cell => cell.title)")
    return [title.rpartition(": ")[2] for title in titles]


def rows(page, name):
    return page.get_by_role("table", name=name, exact=True).locator("tr")


def table(page, name):
    read = "rows => rows.map(row => [...row.cells].map(cell => cell.textContent))"
    return {label: value for label, value, _ in rows(page, name).evaluate_all(read)}


def same(figures, expected):
    """Hold figures against their values, to half a unit of the last digit shown."""
    figures, expected = list(figures), expected.flatten().double()
    (digits,) = {len(figure.partition(".")[2]) for figure in figures}
    assert 10**-digits <= max(expected.abs().max() / 99, 1e-7)
    # A large matrix is kept in half precision.
    slack = 10**-digits / 2 + 5e-4 * float(expected.abs().max())
    assert [*map(float, figures)] == pytest.approx(expected.tolist(), abs=slack)


def overlap(first, second):
    """Tell whether two elements share any height of the screen."""
    a, b = first.bounding_box(), second.bounding_box()
    return a["y"] < b["y"] + b["height"] and b["y"] < a["y"] + a["height"]
