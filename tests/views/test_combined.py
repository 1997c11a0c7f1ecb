"""A mean or a difference is drawn, or refused with its cause, whatever its results disagree on."""

import warnings
from dataclasses import replace

import pytest
import seeing
import tiny
from matplotlib.figure import Figure
from tiny import close

import alti_lens as al

MODEL = tiny.hugging_face("gpt2")
READER = tiny.hugging_face("llama", vocab_size=400, max_position_embeddings=200)
A, B, SHORT, OTHER = tiny.ids(6), tiny.ids(6, 1), tiny.ids(4, 2), tiny.ids(4, 3)
LONG_TASK, SHORT_TASK = (A, B, 5, 6), ([SHORT, OTHER], [OTHER, SHORT], 5, 6)


def cite(question, sources=("Ann is.", "Bob is."), **options):
    prompt = f"Ann is. Bob is. {question}"
    return al.cite(READER, prompt, " Bob.", sources, tokenizer=seeing.tokenizer(), **options)


def evaluated(task, **options):
    return al.evaluate_circuit(MODEL, al.circuit(MODEL, *task), *task, **options)


def patched(*edges):
    return al.circuit(MODEL, *LONG_TASK, method="activation-patching", edges=edges)


PAIRS = {
    "alti": lambda: (al.alti(MODEL, A), al.alti(MODEL, B, keep="rollout", paper=True)),
    "logit": lambda: (al.alti_logit(MODEL, A, pos=2), al.alti_logit(MODEL, B, 7, paper=True)),
    "attribute": lambda: (
        al.attribute(MODEL, A, 5, method="frozen-linear"),
        al.attribute(MODEL, B, 6, method="erasure"),
    ),
    "plus": lambda: (al.alti_plus(MODEL, A, [4, 5]), al.alti_plus(MODEL, B, [6, 7], paper=True)),
    "routes": lambda: (al.routes(MODEL, A), al.routes(MODEL, B)),
    "qk": lambda: (
        al.qk(MODEL, A, "L1H1", src=1, against=2),
        al.qk(MODEL, B, "L1H0", dest=4, src=3, against=0),
    ),
    "circuit": lambda: (
        al.circuit(MODEL, *LONG_TASK, spans={"start": [0, 1]}),
        al.circuit(MODEL, *SHORT_TASK, method="routes"),
    ),
    "circuit test": lambda: (evaluated(LONG_TASK), evaluated(SHORT_TASK, ablate="zero")),
    "comparison": lambda: (al.compare(MODEL, A, None, 5, 6), al.compare(MODEL, B, None, 5, 6)),
    "citations": lambda: (
        cite("Who else is?", {"ann": "Ann is.", "bob": "Bob is."}),
        cite("Who?", method="delete"),
    ),
}


@pytest.mark.parametrize("kind", PAIRS)
def test_results_that_disagree_in_their_labels_are_drawn_and_saved(kind, tmp_path):
    a, b = PAIRS[kind]()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", al.AltiWarning)
        combined = a - b, b - a, a - a, al.Batch([a, b]).mean(), al.Batch([b, a]).mean()
    for result in combined:
        assert "None" not in result.to_svg()
        assert "alti-lens-scene" in result._repr_html_()
        result.save(tmp_path / "saved")
        assert al.read(tmp_path / "saved") == result
    axes = Figure().subplots()
    assert combined[0].plot(ax=axes) is axes.figure


def test_a_difference_of_two_sources_is_the_score_of_one_against_the_other():
    difference = al.qk(MODEL, A, "L1H1", src=1) - al.qk(MODEL, A, "L1H1", src=3)
    expected = al.qk(MODEL, A, "L1H1", src=1, against=3).score
    close(difference.score, expected)
    assert f"different positions?</strong> The scores differ by {expected:.2f}" in (
        difference.to_html()
    )


def test_a_comparison_names_its_prompts_and_answers():
    words = al.compare(MODEL, *LONG_TASK, methods=["alti", "activation-patching"]).to_html()
    corrupted = " ".join(f"&lt;{id}&gt;" for id in B.tolist())
    assert f"Corrupted: {corrupted}" in words
    assert "Against: &#8220;&lt;6&gt;" in words


REFUSALS = {
    "against another source": lambda: (
        al.qk(MODEL, A, "L1H1", src=1) - al.qk(MODEL, A, "L1H1", src=1, against=2)
    ),
    "log-probability difference": lambda: cite("Who?") - cite("Who?", incorrect=" Ann."),
    "same spans": lambda: (
        al.circuit(MODEL, *LONG_TASK, spans={"x": 1, "y": 2})
        - al.circuit(MODEL, *LONG_TASK, spans={"y": 2, "x": 1})
    ),
    "same edges": lambda: (patched(("embed", "logits")) - patched(("MLP0", "logits"))).to_html(),
    "no shares": lambda: (al.routes(MODEL, A) - al.routes(MODEL, B)).plot("graph"),
    "no positions": lambda: al.circuit(MODEL, *LONG_TASK, method="routes").plot("positions"),
}


@pytest.mark.parametrize("cause", REFUSALS)
def test_what_cannot_be_combined_or_drawn_is_refused_with_its_cause(cause):
    with pytest.raises(al.AltiError, match=cause):
        REFUSALS[cause]()


@pytest.mark.parametrize("explain", [al.circuit, al.compare])
def test_a_first_span_is_not_taken_for_the_bos(explain):
    result = explain(MODEL, *LONG_TASK, spans={"start": [0, 1]})
    began, bare = (replace(result, info=replace(result.info, bos=bos)) for bos in (True, False))
    assert began._repr_html_() == bare._repr_html_()
    assert (began - began).str_tokens == result.str_tokens
