"""The evaluations: their statistics, their protocols, their data and their command."""

import csv
import functools
import hashlib
import http.server
import json
import threading

import numpy
import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn import metrics

import alti_lens as al
from alti_lens import cli, evals
from alti_lens.evals import datasets, statistics
from alti_lens.evals.sanity import shuffled
from alti_lens.host.adapters import adapt

PROMPTS = [
    ("text", "answer", "incorrect", "evidence"),
    ("The keys to the cabinet", "are", "is", "keys"),
    ("Mary has hurt", "herself", "himself", "Mary"),
    ("Tom sold this", "sketch", "sketch", "this"),
    ("Tom sold these", "cars", "car", "the"),
]
TRANSLATIONS = [
    ("source", "target", "label", "links"),
    ("Das Haus ist klein .", "The house is small .", 0, "1-1 2-2 3-3 4-4 5p5"),
    ("Ich komme", "I am coming", 1, "1-1 2p2 2-3"),
    ("", "Nothing", 1, ""),
]


def write(path, rows):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    return path


@given(st.lists(st.tuples(st.integers(0, 5), st.booleans()), min_size=2))
def test_statistics_equal_scikit_learns_and_scipys(rows):
    scores, labels = map(numpy.array, zip(*rows, (0, True), (5, False), strict=True))
    assert statistics.roc_auc(scores, labels) == pytest.approx(
        metrics.roc_auc_score(labels, scores)
    )
    assert statistics.correlation(scores > 2, labels) == pytest.approx(
        metrics.matthews_corrcoef(labels, scores > 2), abs=1e-9
    )
    assert statistics.ranks(scores).tolist() == stats.rankdata(scores).tolist()


def test_an_interval_has_the_width_of_the_standard_error():
    values = numpy.random.default_rng(0).normal(size=900)
    low, high = statistics.mean(values).interval
    assert high - low == pytest.approx(2 * 1.96 * values.std() / 30, rel=0.1)


def test_evidence_ranks_counts_skips_and_gives_ties_nothing(small, tmp_path):
    def earliest(model, ids, answer, incorrect):
        return -torch.arange(len(ids))

    def flat(model, ids, answer, incorrect):
        return torch.zeros(len(ids))

    data = write(tmp_path / "mine.csv", PROMPTS)
    for bos in (False, True):
        first, second = evals.evidence(
            small("gpt2"), data, methods=[earliest, flat], prepend_bos=bos
        ).rows
        assert (first["subset"], first["n"], first["score"]) == ("mine", 2, (1 / 2 + 1) / 2)
        assert second["score"] == pytest.approx((1 / 5 + 1 / 3) / 2)
    assert first["skipped_why"] == {
        "both words start with the same token": 1,
        "the evidence is not in the text": 1,
    }


def test_faithfulness_equals_a_naive_loop(small, tmp_path):
    model, words = small("bert_classifier"), "it was a long and very dull film about a dog".split()  # noqa: SIM905
    (tmp_path / "own.tsv").write_text(" ".join(words) + "\t0\n")

    def probabilities(kept):
        return tiny.logits(model, model.tokenizer(" ".join(kept))["input_ids"]).softmax(0)

    whole, answer = probabilities(words).max(0)
    low, high, drops = whole, probabilities([])[answer], []
    for count in (1, 1, 2, 3, 6):
        low = min(low, probabilities(words[count:])[answer])
        high = max(high, probabilities(words[:count])[answer])
        drops.append([whole - low, whole - high])
    (row,) = evals.faithfulness(
        model, tmp_path, methods=lambda _, ids, *rest: -torch.arange(len(ids))
    ).rows
    tiny.close([row["comprehensiveness"], row["sufficiency"]], torch.tensor(drops).sum(0) / 6)
    tiny.close(row["deletion_curve"]["50"], probabilities(words[6:])[answer])


def test_alignment_error_rate_of_a_known_aligner(small, tmp_path):
    def last_word(result):
        weights = torch.zeros_like(result.source)
        weights[:, -2] = 1
        return weights

    data = write(tmp_path / "gold.csv", TRANSLATIONS)
    (row,) = evals.alignment(small("t5"), data, methods=last_word).rows
    # Eight links, of which one is sure and three are possible, against six sure ones.
    assert (row["score"], row["n"], row["skipped"]) == (pytest.approx(1 - 4 / 14), 2, 1)


def test_a_link_to_no_word_is_named(small, tmp_path):
    data = write(tmp_path / "gold.csv", [*TRANSLATIONS, ("a", "b", 0, "0-1")])
    with pytest.raises(al.AltiError, match=r"gold.csv, line 5: '0-1' is no link"):
        evals.alignment(small("t5"), data)


def test_hallucination_scores_meet_their_own_labels(small, tmp_path):
    def short(result):
        return -len(result.target_ids)

    data, model = write(tmp_path / "own.csv", TRANSLATIONS), small("t5")
    mine, alti = evals.hallucinations(model, data, methods=[short, "alti-plus"], template="{}").rows
    assert (mine["score"], mine["n"], mine["skipped"]) == (1, 2, 1)
    fine, bad = (al.alti_plus(model, *row[:2]).metrics()["avg_sc"] for row in TRANSLATIONS[1:3])
    assert alti["score"] == (bad < fine)


def test_a_missing_embedder_is_left_out_of_the_default_methods(small, tmp_path):
    data, model = write(tmp_path / "own.csv", TRANSLATIONS), small("t5")
    with pytest.warns(al.AltiWarning, match="embedding similarity is left out"):
        assert len(evals.hallucinations(model, data, embedder=str(tmp_path)).rows) == 19


@pytest.mark.pretrained
def test_the_embedder_gives_unit_vectors_whatever_else_is_in_the_batch():
    from alti_lens.host.loading.embedder import Embedder

    embed = Embedder("sentence-transformers/all-MiniLM-L6-v2", "cpu")
    together = embed(["a much longer sentence", "short"])
    tiny.close(together[1], embed(["short"])[0])
    tiny.close(together.norm(dim=1), [1.0, 1.0])


def test_sanity_tells_a_blind_method_and_puts_the_weights_back(small, tmp_path):
    model, data = small("gpt2"), write(tmp_path / "mine.csv", PROMPTS)
    before = al.alti_logit(model, "The keys")
    rows = evals.sanity(model, data, methods=["alti-logit", lambda _, ids, *rest: ids]).rows
    assert all(row["change"] > 0.05 for row in rows[:3])
    assert [(row["change"], row["score"]) for row in rows[3:]] == [(0, pytest.approx(1))] * 3
    assert al.alti_logit(model, "The keys") == before


def test_shuffled_weights_are_restored_after_an_error():
    layer = torch.nn.Linear(4, 4)
    before = layer.weight.detach().clone()
    with pytest.raises(KeyError, match="on purpose"), shuffled([layer]):
        raise KeyError("on purpose")
    assert layer.weight.equal(before)


@pytest.fixture
def origin(tmp_path, monkeypatch):
    served = tmp_path / "served/owner/commit"
    served.mkdir(parents=True)
    file = write(served / "set.csv", PROMPTS)
    entry = {
        "path": "owner/commit",
        "sha256": {"set.csv": hashlib.sha256(file.read_bytes()).hexdigest()},
    }
    monkeypatch.setitem(datasets.ORIGINS, "own", entry)
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path / "served")
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("ALTI_LENS_MIRROR", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield file
        server.shutdown()


def test_a_download_with_the_wrong_checksum_is_refused(origin):
    origin.write_text("something else")
    with pytest.raises(al.AltiError, match="wrong checksum"):
        datasets.locate(None, ["own"])


def test_a_download_is_cached(origin):
    content = origin.read_bytes()
    datasets.locate(None, ["own"])
    origin.unlink()
    assert datasets.locate(None, ["own"])[0].read_bytes() == content


def test_a_damaged_cache_is_downloaded_again(origin):
    (path,) = datasets.locate(None, ["own"])
    path.write_text("damaged")
    assert datasets.locate(None, ["own"])[0].read_bytes() == origin.read_bytes()


def test_a_failed_download_says_where_to_put_the_file(origin):
    origin.unlink()
    with pytest.raises(
        al.AltiError, match=r"http://127.*/owner/commit/set.csv.* put it at .*set.csv"
    ):
        datasets.locate(None, ["own"])


def test_the_checksums_are_those_of_the_public_files(shared):
    for name, entry in datasets.ORIGINS.items():
        for file, checksum in entry["sha256"].items():
            assert (
                hashlib.sha256((shared / "data" / name / file).read_bytes()).hexdigest() == checksum
            )


@pytest.mark.parametrize(
    ("name", "family", "method"),
    [
        ("evidence", "gpt2", "best,random"),
        ("faithfulness", "gpt2", "best,erasure"),
        ("faithfulness", "bert_classifier", "alti"),
        ("hallucinations", "t5", "avg-sc,coverage"),
        ("alignment", "t5", "best,attention"),
        ("sanity", "bert_classifier", "alti"),
    ],
)
def test_each_command_prints_and_plots(folder, tmp_path, capsys, name, family, method):
    data = write(tmp_path / "$x$.csv", TRANSLATIONS if family == "t5" else PROMPTS)
    command = ["eval", name, "--data", str(data), "--model", folder(family), "--method", method]
    assert cli.main([*command, "--limit", "2", "--json", "--plot", str(tmp_path / "p.png")]) == 0
    rows = json.loads(capsys.readouterr().out)["rows"]
    assert {(row["subset"], row["n"]) for row in rows} == {("$x$", 2)}
    assert all(row["low"] <= row["score"] <= row["high"] for row in rows)
    assert (tmp_path / "p.png").read_bytes().startswith(b"\x89PNG")
    assert cli.main([*command, "--limit", "2"]) == 0
    assert f"{rows[0]['score']:.3f} [" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["evidence", "--method", "lime"], "'alti-logit'"),
        (["evidence", "--data", "nowhere"], "does not exist"),
        (["evidence", "--data", "FILE", "--rows", "3"], "--rows 3 is unknown. Use even, odd"),
        (["hallucinations", "--data", "FILE"], "no column 'src' or 'source'"),
        (["alignment"], "put it at"),
        (["sanity", "--plot", "a.gif"], ".png"),
    ],
)
def test_mistakes_are_named_before_the_model_loads(tmp_path, capsys, arguments, words):
    arguments = [str(write(tmp_path / "a.csv", PROMPTS)) if a == "FILE" else a for a in arguments]
    assert cli.main(["eval", *arguments, "--model", str(tmp_path)]) == 1
    assert words in capsys.readouterr().err


def test_gpt2_routes_to_distant_evidence(gpt2, shared):
    """On all rows the prototype of the protocol gave .964 and .827."""
    data = shared / "data/blimp/anaphor_gender_agreement.csv"
    routed, unrouted = evals.evidence(gpt2, data, methods=["alti-logit", "logit"], limit=200).rows
    assert routed["score"] == pytest.approx(0.964, abs=0.025)
    assert unrouted["score"] == pytest.approx(0.827, abs=0.05)


def test_flan_t5_finds_hallucinations(pretrained, shared):
    model, data = pretrained("google/flan-t5-small"), shared / "data"
    methods = ["avg_sc", "log-probability"]
    alti, logprob = evals.hallucinations(model, data, methods=methods, rows="::12").rows
    assert alti["any"] > 0.78 > logprob["any"]


def test_flan_t5_aligns_words(pretrained, shared):
    model, data = pretrained("google/flan-t5-small"), shared / "data"
    table = evals.alignment(model, data, methods=["alti", "best"], limit=40)
    assert table.rows[-1]["score"] < 0.33 < table.summary[0]["score"] < 0.55


@pytest.fixture
def llama_and_questions(folder, tmp_path):
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(folder("llama"))
    model.config.max_position_embeddings = 256
    paragraphs = [
        {
            "context": f"{name} lives in {city}. It rains. A dog barks.",
            "qas": [{"question": f"Where is {name}?", "answers": [{"text": city}]}],
        }
        for name, city in (("Ann", "Oslo"), ("Bob", "Rome"), ("Cy", "Lima"))
    ]
    path = tmp_path / "squad.json"
    path.write_text(json.dumps({"data": [{"paragraphs": paragraphs}]}))
    return model, path


def test_citations_are_held_against_deletions(llama_and_questions):
    model, path = llama_and_questions

    def deletion(model, prompt, answer, groups):
        def logprob(gone):
            ids = [id for k, id in enumerate(prompt) if k not in gone] + answer[:-1]
            logits = model(torch.tensor([ids])).logits[0, -len(answer) :]
            return logits.log_softmax(-1)[range(len(answer)), answer].sum()

        return torch.stack([logprob([]) - logprob(group) for group in groups])

    def backwards(*given):
        return -deletion(*given)

    methods = [deletion, backwards, "best", "contextcite", "attention", "overlap", "attnlrp"]
    table = al.evals.citations(model, path, methods=methods, cases=["decoy"], progress=False)
    assert (table.rows[0]["share"], table.rows[0]["rank"]) == pytest.approx((1, 1))
    assert table.rows[1]["rank"] == pytest.approx(-1)
    assert table.rows[2]["share"] == pytest.approx(1)
    assert all(-1 < row["rank"] < 1 for row in table.rows[3:])


def test_the_support_score_is_compared_with_the_log_probability(llama_and_questions):
    model, path = llama_and_questions
    table = al.evals.citations(model, path, methods="best", cases="support", progress=False)
    assert [row["method"] for row in table.rows] == ["removal", "log-probability"]


def test_the_default_circuit_task_pairs_off_on_gpt2(gpt2):
    from alti_lens.evals import circuit_tasks

    for record in circuit_tasks.agreement(adapt(gpt2).vocabulary, 200).records:
        clean, corrupted = (gpt2.to_tokens(record.values[k]) for k in ("clean", "corrupted"))
        assert clean.shape == corrupted.shape
