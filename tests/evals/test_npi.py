"""The NPI study: its sentences, and each method on tiny models."""

import json
import re
from collections import Counter

import numpy
import pytest
import tiny
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import alti_lens as al
from alti_lens import cli
from alti_lens.evals import npi, statistics
from alti_lens.evals.npi import classifiers, cloze, grammar, lexicon, tuning
from alti_lens.evals.npi.corpus import Corpus, _pairs
from alti_lens.evals.npi.encoders import Encoder, GloveBag
from alti_lens.host.loading import pretrained

LICENSORS = r"(?i)rarely|seldom|never|if|no|only|all|every|each|whether|not|\w+est"


def test_the_lexicon_repeats_no_word():
    words = [(entry.part, entry.form) for entry in lexicon.entries()]
    assert len(set(words)) == len(words) >= 1000


def test_the_papers_size_without_a_repeat():
    sentences = npi.generate()
    assert len({s.text for s in sentences}) == len(sentences) == 136_000


def test_generated_splits_have_the_papers_sizes():
    assert [len(Corpus(None, None, None).split("only", s)) for s in grammar.SPLITS] == [
        10_000,
        1000,
        1000,
    ]


@settings(max_examples=8)
@given(st.integers(0, 10**6))
def test_paradigms_are_whole_and_labelled_by_their_features(seed):
    sentences = npi.generate(24, seed=seed)
    assert sentences == npi.generate(24, seed=seed) != npi.generate(24, seed=seed + 1)
    assert Counter(s.split for s in sentences) == {"train": 1360, "dev": 136, "test": 136}
    for paradigm in grammar.paradigms(sentences):
        assert len({s.split for s in paradigm.values()}) == 1
        for s in paradigm.values():
            assert len(paradigm) == (4 if s.environment == "simplequestions" else 8)
            # Each feature is read off the text, not taken from the generator.
            has_npi = bool(re.search(r"(?i)\b(any|ever)\b", s.text))
            in_scope = s.scope_span[0] <= s.npi_span[0] < s.scope_span[1]
            licensed = bool(re.fullmatch(LICENSORS, s.text[slice(*s.licensor_span)]))
            licensed = s.text.endswith("?") if len(paradigm) == 4 else licensed
            assert (s.npi, s.scope, s.licensor) == (has_npi, in_scope, licensed)
            assert s.acceptable == (not has_npi or (in_scope and licensed))
            assert has_npi == (s.text[slice(*s.npi_span)].lower() in ("any", "ever"))


def test_cloze_pairs_differ_in_one_word():
    pairs = Corpus(None, 80, None).cloze(list(npi.ENVIRONMENTS), False)
    assert len({(p.environment, p.contrast) for p in pairs}) == 17
    for pair in pairs:
        assert sum(a != b for a, b in zip(pair.good.split(), pair.bad.split(), strict=True)) == 1


def test_the_published_set_loads_and_gives_its_own_pairs(shared):
    corpus = Corpus(shared / "data", None, None)
    tests = [s for name in npi.ENVIRONMENTS for s in corpus.split(name, "test")]
    listed = _pairs(shared / "data/npi/npi_minimal_pairs.tsv")
    assert Counter(grammar.pairs(tests)) == Counter(listed)
    only = [s for s in tests if s.environment == "only" and s.licensor and s.npi]
    assert {s.text[slice(*s.licensor_span)].lower() for s in only} == {"only"}
    assert {s.text[slice(*s.npi_span)].lower() for s in only} == {"any", "ever"}
    assert len(corpus.cloze(list(npi.ENVIRONMENTS), False)) == 3869


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("licensor=1-scope=1-npi_present=1-paradigm=1\tyes\t\tA.", "label is 'yes'"),
        ("licensor=1-npi_present=1-paradigm=1\t1\t\tA.", "must name licensor, scope"),
        ("licensor=1-scope=1-npi_present=1-paradigm=1\t1", "no sentence"),
        ("licensor=1-scope=1-npi_present=1-paradigm=1\t1\t\tA.\tB.", "more cells"),
    ],
)
def test_a_malformed_row_is_named(tmp_path, line, words):
    (tmp_path / "only").mkdir()
    good = "licensor=1-scope=1-npi_present=0-paradigm=1\t1\t\tA.\n"
    (tmp_path / "only/dev.tsv").write_text(good + line)
    with pytest.raises(al.AltiError, match=f"only/dev.tsv, line 2.*{words}"):
        Corpus(tmp_path, None, None).split("only", "dev")


CLOZE_TEXTS = [
    ("The cat has also left.", "The cat has ever left."),
    ("If it did.", "So that it did."),
]


def test_masked_cloze_compares_the_logits_at_the_mask(small, folder):
    pairs = [grammar.MinimalPair("only", "npi", *pair) for pair in CLOZE_TEXTS]
    bert = small("bert")
    logits = tiny.logits(bert, bert.tokenizer("The cat has [MASK] left.")["input_ids"])[4]
    also, ever = logits[bert.tokenizer.convert_tokens_to_ids(["also", "ever"])]
    for model in (bert, folder("bert")):
        scorer = cloze.LanguageModel.of(model)
        tiny.close(
            cloze._masked(scorer, [tuple(map(scorer.ids, CLOZE_TEXTS[0]))], False)[0], also - ever
        )
        (row,) = cloze.cloze(scorer, pairs, False)
        assert (row["score"], row["n"], row["skipped"]) == (also > ever, 1, 1)


def test_causal_cloze_compares_the_log_probabilities_of_sentences(small, folder):
    scorer = cloze.LanguageModel.of(small("gpt2"))
    plain = pretrained.load(folder("gpt2"), head=True)[0]
    good, bad = (torch.tensor([scorer.ids(text)]) for text in CLOZE_TEXTS[1])
    losses = [plain(ids, labels=ids).loss.item() * (ids.shape[1] - 1) for ids in (good, bad)]
    found = cloze._causal(scorer, [tuple(map(scorer.ids, CLOZE_TEXTS[1]))], False)
    assert found == pytest.approx([losses[1] - losses[0]], abs=1e-3)


def test_probes_find_a_word_but_not_shuffled_labels(folder):
    from alti_lens.evals.npi.encoders import StaticBag

    bag, corpus = (
        StaticBag("", *pretrained.load(folder("bert"), head=False)[:2]),
        Corpus(None, 1000, 2000),
    )
    bag.table = torch.randn(len(bag.table), 256)
    splits = [corpus.split("only", split) for split in grammar.SPLITS]
    features = [bag([s.text for s in found]) for found in splits]
    labels = [numpy.array([s.licensor for s in found]) for found in splits]
    for shuffle, low, high in ((False, 0.95, 1.01), (True, -0.1, 0.1)):
        y = [
            numpy.random.default_rng(k).permutation(u) if shuffle else u
            for k, u in enumerate(labels)
        ]
        probe = classifiers.fit(features[0], y[0], features[1], y[1])
        assert low < statistics.correlation(probe(features[2]) > 0, y[2]) < high


def test_training_sets_and_pair_methods_on_features_that_are_known():
    """Only "only" reveals its labels, so a score shows which rows a classifier learned from."""
    corpus = Corpus(None, 80, None)
    every = [
        s for e in npi.ENVIRONMENTS for split in grammar.SPLITS for s in corpus.split(e, split)
    ]
    known = {s.text: [s.acceptable * (s.environment == "only"), s.npi] for s in every}
    rows = classifiers.evaluate(
        lambda texts: numpy.array([known[text] for text in texts], float),
        corpus.split,
        classifiers.METHODS,
        ["own", "others", "all-but-one"],
        ["only"],
        [],
        False,
    )
    scores = {(r["method"], r["train"], r["contrast"]): r["score"] for r in rows}
    assert scores["acceptability", "own", None] == pytest.approx(1)
    assert (
        scores["absolute-pair", "own", "scope"] == scores["gradient-pair", "own", "licensor"] == 1
    )
    for train in ("others", "all-but-one"):
        assert scores["gradient-pair", train, "npi"] == 1
        assert (
            scores["gradient-pair", train, "licensor"]
            == scores["absolute-pair", train, "scope"]
            == 0
        )
        assert scores["probing", train, "npi"] == pytest.approx(1)


def test_fine_tuning_learns_resumes_exactly_and_restores_the_encoder(folder, tmp_path, monkeypatch):
    corpus = Corpus(None, 64, 320)
    task = tuning.Examples(
        *(
            [(s.text, int(s.npi)) for s in corpus.split("simplequestions", k)]
            for k in ("train", "dev")
        )
    )
    texts, recipe = [text for text, _ in task.dev], tuning.TrainingRecipe(8, 5e-3)

    def tune(work):
        encoder = Encoder("tiny", *pretrained.load(folder("bert"), head=False)[:2], work, False)
        before = encoder.states(texts)[0]
        with tuning.tuned(encoder, task, recipe) as (_, score):
            features = encoder(texts)
        assert encoder.states(texts)[0].equal(before)
        return score, features

    score, unbroken = tune(tmp_path / "a")
    assert score > 0.9
    steps, real = [], tuning._predict

    def interrupted(*arguments):
        steps.append(None)
        if len(steps) == 30:
            raise KeyboardInterrupt
        return real(*arguments)

    monkeypatch.setattr(tuning, "_predict", interrupted)
    with pytest.raises(KeyboardInterrupt):
        tune(tmp_path / "b")
    assert list(tmp_path.glob("b/checkpoints/*/state.safetensors"))
    tiny.close(tune(tmp_path / "b")[1], unbroken)
    steps.clear()
    tiny.close(tune(tmp_path / "b")[1], unbroken)
    assert not steps


@pytest.mark.parametrize("kind", ["pairs", "tags"])
def test_intermediate_training_changes_the_encoder(folder, tmp_path, kind):
    rows = [
        {"premise": "A dog ran.", "hypothesis": f"{word} ran.", "label": label}
        if kind == "pairs"
        else {"tokens": [word, "outran", "us"], "tags": ["NP", r"(S\NP)/NP", f"N{label}"]}
        for word, label in [("Nobody", 0), ("Something", 1), ("Rex", 2), ("It", -1)] * 10
    ]
    (tmp_path / "task.jsonl").write_text("\n".join(map(json.dumps, rows)))
    options = dict(methods="probing", train="own", environments="only", limit=16, work=tmp_path)
    npi.study(folder("bert"), **options)
    cached = len(list(tmp_path.glob("features/*")))
    table = npi.study(
        folder("bert"), **options, intermediate=tmp_path / "task.jsonl", learning_rate=1e-2
    )
    assert (
        "30 rows, 3 labels, 10 rows without" if kind == "pairs" else "40 rows, 6 labels"
    ) in repr(table)
    assert len({path.read_bytes() for path in tmp_path.glob("features/*")}) == 2 * cached


def test_glove_is_max_pooled(tmp_path):
    path = tmp_path / "glove.txt"
    path.write_text("the 1 -2\n. . . 9 9\ncat -3 4\n. 0 0\n")
    with pytest.warns(al.AltiWarning, match=r"lacks 1 of 4 words, such as \['purred'\]"):
        assert GloveBag(path, ["The cat purred."])(["The cat purred."]).tolist() == [[1, 4]]


def test_a_short_glove_vector_is_named(tmp_path):
    path = tmp_path / "glove.txt"
    path.write_text("the 1 -2\ncat 3\n")
    with pytest.raises(al.AltiError, match=r"glove\.txt, line 2"):
        GloveBag(path, ["The cat"])


@pytest.mark.parametrize("family", ["bert", "gpt2"])
def test_attribution_is_alti_logit_at_the_npis_place(small, family):
    model = small(family)
    table = npi.study(model, methods="attribution", environments="quantifiers", limit=8)
    (paradigm,) = grammar.paradigms(Corpus(None, 8, None).split("quantifiers", "test"))
    s, other = paradigm[True, True, True], paradigm[True, True, False]
    before, after = s.text[: s.npi_span[0]], s.text[s.npi_span[1] :]
    text = f"{before}[MASK]{after}" if family == "bert" else "<|endoftext|>" + before.rstrip()
    why = al.alti_logit(model, text, " any", " " + other.text[slice(*other.npi_span)], paper=True)
    scores = why.scores[~torch.tensor(why._tokens.special)]
    row = next(row for row in table.rows if row["explainer"] == "alti-logit")
    assert (row["word"], row["scope"], row["n"]) == ("licensor", "in", 1)
    tiny.close(row["share"], scores[0] / scores.abs().sum(), 1e-4)
    assert row["score"] == 1 / int((scores >= scores[0]).sum())


@pytest.fixture
def command(folder):
    return ["eval", "npi", "--model", folder("bert"), "--limit", "16", "--environment", "only"]


def test_the_command_runs_the_whole_study(command, tmp_path, capsys):
    assert cli.main([*command, "--json", "--plot", str(tmp_path / "maps.svg")]) == 0
    found = json.loads(capsys.readouterr().out)
    assert len({row["method"] for row in found["rows"]}) == 6
    assert {row.get("train") for row in found["rows"]} == {
        "own",
        "others",
        "all-but-one",
        "all",
        None,
    }
    assert any(note.startswith("CoLA is left out") for note in found["notes"])
    assert "<svg" in (tmp_path / "maps.svg").read_text()


def test_the_command_averages_over_fine_tuning_seeds(command, tmp_path, capsys):
    options = [
        "--method",
        "acceptability",
        "--train",
        "own",
        "--finetune",
        "--seeds",
        "2",
        "--json",
    ]
    assert cli.main([*command, *options]) == 0
    (row,) = json.loads(capsys.readouterr().out)["rows"]
    assert row["score"] == pytest.approx(sum(row["seeds"]) / 2)
    assert len(list(tmp_path.glob("cache/npi-work/checkpoints/*/best.safetensors"))) == 2


def test_the_command_takes_a_bag_of_words(command, capsys):
    assert cli.main([*command, "--bag-of-words", "--train", "own"]) == 0
    assert "static embeddings" in capsys.readouterr().out


def test_cloze_refuses_a_bag_of_words(command, capsys):
    assert cli.main([*command, "--bag-of-words", "--method", "cloze"]) == 1
    assert "The method cloze uses the language model as it is" in capsys.readouterr().err
