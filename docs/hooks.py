"""What the site has beyond docs/: the README, the reference, the gallery and typeset equations."""

import re
from pathlib import Path

import griffe
from latex2mathml.converter import convert
from mkdocs.structure.files import File

import alti_lens as al
from alti_lens.views import html

ROOT = Path(__file__).parents[1]
CLEAN = "When Mary and John went to the store, John gave a drink to"
STORY = "Ann lives in Oslo. Bob has a dog. Q: Where does Ann live? A:"


def gallery():
    model, corrupted = al.load("gpt2"), CLEAN.replace(", John", ", Mary")
    task = CLEAN, corrupted, " Mary", " John"
    graph = al.circuit(model, *task)
    return {
        "alti_logit": al.alti_logit(model, CLEAN, " Mary", " John"),
        "alti": al.alti(model, CLEAN),
        "alti_plus": al.alti_plus(model, STORY, " In Oslo."),
        "cite": al.cite(model, STORY, " In Oslo."),
        "routes": al.routes(model, CLEAN),
        "compare": al.compare(model, *task, methods=["alti_logit", "secants"]),
        "circuit": graph,
        "evaluate_circuit": al.evaluate_circuit(model, graph, *task),
        "qk": al.qk(model, CLEAN, "L9H9", src=2, against=4),
    }


class FencedExamples(griffe.Extension):
    """Mark each docstring's example as code."""

    def on_instance(self, *, obj, **_):
        if obj.docstring:
            example = r"(?ms)^(>>> .*?)(?=\n\n|\Z)"
            obj.docstring.value = re.sub(example, r"```pycon\n\1\n```", obj.docstring.value)


def reference():
    modules = (al, al.evals, al.evals.npi)
    things = (getattr(module, name) for module in modules for name in module.__all__)
    entries = (f"::: {one.__module__}.{one.__name__}" for one in things if callable(one))
    return "\n\n".join(["# Reference", *entries])


def on_files(files, config):
    pages = {"reference.md": reference(), "gallery.md": "# Gallery\n\nEach page is live, on GPT-2."}
    for name, result in gallery().items():
        pages[f"gallery/{name}.html"] = html.page(result.to_html(interactive=True), name)
        frame = f'<iframe src="{name}.html" title="{name}" width="100%" height="700"></iframe>'
        pages["gallery.md"] += f"\n\n## `al.{name}`\n\n{frame}"
    for page, source in (("index.md", "README.md"), ("changelog.md", "CHANGELOG.md")):
        pages[page] = (ROOT / source).read_text("utf-8").replace("](docs/", "](")
    for path in (ROOT / "LICENSE", ROOT / "CITATION.cff", *ROOT.glob("notebooks/*.ipynb")):
        pages[path.relative_to(ROOT).as_posix()] = path.read_text("utf-8")
    for name, content in pages.items():
        files.append(File.generated(config, name, content=content))
    return files


def on_page_markdown(markdown, **_):
    """Point links at the site's own copies, and typeset equations, so that it needs no network."""
    markdown = re.sub(r"\]\((\.\./)?CHANGELOG.md", "](changelog.md", markdown)
    markdown = markdown.replace("](../notebooks/", "](notebooks/")
    return re.sub(
        r"(?s)```math\n(.*?)```",
        lambda block: f"<div>{convert(block[1], display='block')}</div>",
        markdown,
    )
