"""A BART classifier reads one text through both stacks, and a span of it covers both copies."""

import pytest
import seeing
import tiny
import transformers
from tiny import close, total

import alti_lens as al

WORDS = seeing.tokenizer()
TEXT = "<s>a bank, a loan</s>"
IDS = {f"{name}_token_id": getattr(WORDS, f"{name}_token_id") for name in ("bos", "eos", "pad")}
WRITER = tiny.hugging_face("bart", vocab_size=len(WORDS), **IDS)
WRITER.config.decoder_start_token_id = WORDS.eos_token_id
CLASSIFIER = tiny.randomise(transformers.BartForSequenceClassification(WRITER.config)).eval()


def positions_of(word, result):
    starts = [k for k in range(len(result.scores)) if result.str_tokens[k:][:4] == list(word)]
    assert len(starts) == 2
    return [start + k for start in starts for k in range(4)]


@pytest.fixture(scope="module")
def why():
    return al.alti_logit(CLASSIFIER, TEXT, 1, tokenizer=WORDS)


@pytest.mark.parametrize("method", ["alti-logit", "frozen-linear"])
def test_a_span_of_text_adds_both_copies(why, method):
    result = (
        why
        if method == "alti-logit"
        else al.attribute(CLASSIFIER, TEXT, 1, method=method, tokenizer=WORDS)
    )
    merged = result.merge({"lender": "bank"}).merge({"debt": "loan"})
    for name, word in (("lender", "bank"), ("debt", "loan")):
        expected = result.scores[positions_of(word, result)].sum()
        close(merged.scores[merged.str_tokens.index(name)], expected)


def test_spans_of_both_copies_combine_by_name(why):
    other = al.alti_logit(CLASSIFIER, "<s>the bank</s>", 1, tokenizer=WORDS)
    mean = al.Batch([why, other]).merge({"lender": "bank"}).mean()
    assert mean.str_tokens == ["lender", "(rest)"]
    close(total(mean), (why.logit + other.logit) / 2)


def test_a_word_that_the_text_has_twice_is_still_refused(why):
    with pytest.raises(al.AltiError, match="occurs"):
        why.merge({"either": "n"})


def test_the_two_sets_of_heads_are_not_added_up(why):
    merged = why.merge({"lender": "bank"})
    assert "attention heads" not in merged._repr_html_()
    for ask in (merged.top_heads, lambda: merged.head("L0H0"), lambda: merged.to_svg("heads")):
        with pytest.raises(al.AltiError, match="before merge"):
            ask()


def test_a_source_and_an_equal_prefix_stay_apart():
    why = al.alti_logit(WRITER, TEXT, 5, prefix="a bank, a loan", tokenizer=WORDS)
    with pytest.raises(al.AltiError, match="occurs 2 times"):
        why.merge({"lender": "bank"})
