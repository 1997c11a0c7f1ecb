"""`al.cite`, against autograd on the model's own patterns, and against deleting sentences."""

import json

import pandas
import pytest
import tiny
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from tiny import close

import alti_lens as al
from alti_lens import cli
from alti_lens.methods import citations
from alti_lens.text import sources

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NOTES = "The vault code is 4729. Lunch is at noon.\n\nThe ship was built in Bergen."
CHAT = [{"role": "user", "content": f"{NOTES}\n\nWhere was the ship built?"}]
STORY = "Ann is tall. Bob is short. Cy is here."


@pytest.fixture(scope="module")
def saved(folder):
    return folder("llama", max_position_embeddings=128)


@pytest.fixture(scope="module")
def llama(saved):
    return al.load(saved, device="cpu")


def plain(path, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(path, **options).float().eval()


def naive(model, prompt, answer, groups, backward):
    """From the eager model's own patterns and values, one head and one source at a time."""
    layers, seen, first = model.model.layers, {}, len(prompt) - 1
    modules = [m for b in layers for m in (b.self_attn.v_proj, b.self_attn.o_proj)]
    handles = [
        m.register_forward_hook(lambda m, given, made: seen.update({m: (given[0], made)}))
        for m in (*modules, model.model.norm)
    ]
    output = model(torch.tensor([prompt + answer[:-1]]), output_attentions=True)
    for handle in handles:
        handle.remove()
    total = output.logits[0, first:].log_softmax(-1)[range(len(answer)), answer].sum()
    stream, normed = seen[model.model.norm]
    (slope,) = torch.autograd.grad(total, normed, retain_graph=True)
    read = (slope * normed / stream)[0]  # An RMSNorm at its real scale is this gain.

    scores = torch.zeros(len(groups))
    for layer, (block, A) in enumerate(zip(layers, output.attentions, strict=True)):
        A, attention = A[0], block.self_attn
        v = seen[attention.v_proj][1][0].view(-1, 2, 8).repeat_interleave(2, 1)
        z = seen[attention.o_proj][0]
        (gradient,) = torch.autograd.grad(total, z, retain_graph=True)
        z, gradient = z[0].view(-1, 4, 8), gradient[0].view(-1, 4, 8)
        direct = (read @ attention.o_proj.weight).view(-1, 4, 8)
        for k, group in enumerate(groups):
            weight = A[:, :, group].sum(-1).T[..., None]
            sent = torch.einsum("hij,jhe->ihe", A[:, :, group], v[group])
            moved = sent - weight * z
            removed = (moved / (1.05 - weight))[first:]
            if not backward:
                scores[k] += (direct[first:] * removed).sum()
                continue
            scores[k] += (direct * sent).sum() / 2
            if layer >= 1:
                others = [i for i in range(first) if i not in group]
                scores[k] += (gradient[first:] * removed).sum() + (gradient * moved)[others].sum()
    return scores.detach()


@pytest.mark.parametrize("method", ["removal", "removal-direct"])
def test_the_scores_are_the_equations(saved, llama, method):
    eager = plain(saved, attn_implementation="eager")
    for model in (eager, plain(saved), llama):
        cited = al.cite(model, STORY, " So Bob is short.", method=method, prepend_bos=False)
        groups = [cited._tokens.find(sentence) for sentence in cited.sources]
        answer = list(cited._target.ids)
        expected = naive(eager, cited.token_ids, answer, groups, method == "removal")
        assert cited.sources == ["Ann is tall.", "Bob is short.", "Cy is here."]
        close(cited.scores[0], expected, 1e-4)
        logits = tiny.logits(eager, cited.token_ids + answer[:-1])[-len(answer) :]
        close(cited.logprob[0], logits.log_softmax(-1)[range(len(answer)), answer].mean(), 1e-4)
    assert torch.is_grad_enabled()
    assert all(weight.grad is None for weight in eager.parameters())


def test_it_explains_the_run_under_a_hook(saved):
    model, moved = plain(saved), plain(saved)
    before = al.cite(model, STORY, " Bob.")
    model.model.layers[1].mlp.register_forward_hook(lambda _, __, made: 2 * made)
    moved.model.layers[1].mlp.down_proj.weight.data *= 2
    with torch.inference_mode():
        after = al.cite(model, STORY, " Bob.")
    close(after.scores, al.cite(moved, STORY, " Bob.").scores, 1e-4)
    assert (after.scores - before.scores).abs().max() > 1e-2


def test_the_template_is_never_a_source(llama):
    chat = [{"role": "user", "content": "system"}, {"role": "assistant", "content": "Hi. Go on."}]
    chat += [{"role": "user", "content": "One. Two.\n\nThree?"}]
    for unit, expected in {
        "messages": ["system", "Hi. Go on.", "One. Two.\n\nThree?"],
        "paragraphs": ["system", "Hi. Go on.", "One. Two.", "Three?"],
        "sentences": ["system", "Hi.", "Go on.", "One.", "Two.", "Three?"],
    }.items():
        assert al.cite(llama, chat, "Yes.", unit).sources == expected
    replied = al.cite(llama, [*chat, {"role": "assistant", "content": "Yes. No."}])
    assert replied.statements == ["Yes.", "No."]
    assert replied == al.cite(llama, chat, "Yes. No.")


def test_passages_names_and_files(llama, small, tmp_path):
    cited = al.cite(llama, STORY, " Bob. Ann.", {"a": "Ann is tall.", "c": "Cy is here."})
    assert (cited.names, cited.scores.shape) == (["a", "c"], (2, 2))
    assert cited.top(1, statement=1)[0].score == cited.scores[1].max()
    cited.save(tmp_path / "cited.safetensors")
    assert al.read(tmp_path / "cited.safetensors") == cited
    assert len(cited.to_frame()) == 4
    for passages, cause in (
        (["Dee"], "is not in the prompt"),
        (["Bob is short.", "Ann is tall."], "after the source before it"),
    ):
        with pytest.raises(al.AltiError, match=cause):
            al.cite(llama, STORY, " Bob.", passages)
    with pytest.raises(al.AltiError, match="need a decoder"):
        al.cite(small("t5"), STORY)


@pytest.mark.parametrize("method", ["alti-logit", "attnlrp", "gradient-x-input"])
def test_a_method_of_attribute_is_summed_over_the_source(llama, method):
    model, how = llama, {"method": method, "prepend_bos": False}
    cited = al.cite(model, STORY, " Bob is", **how)
    metric = "logprob" if method == "attnlrp" else None
    whole = al.attribute(model, STORY, target=" Bob is", metric=metric, **how).sum()
    sums = [whole.scores[cited._tokens.find(sentence)].sum() for sentence in cited.sources]
    close(cited.scores[0], torch.stack(sums), 1e-4)


def test_reasoning_is_no_statement_and_passes_its_sources_on(llama):
    cited = al.cite(llama, CHAT, "<think>It says Bergen. Good.</think> In Bergen.")
    assert cited.statements == ["In Bergen."]
    # The columns: two sources, two sentences of the answer, and the rest.
    scores = torch.tensor([[3.0, 1, 0, 0, 0], [0, 0.5, 8, 0, 0]])
    close(citations.traced(scores, [[0], [1]], 2, 1), [[3, 1], [6, 2.5]])
    close(citations.traced(scores, [[0], [1]], 2, 0), scores[:, :2])  # No statement lends support.
    with pytest.raises(al.AltiError, match="inside its reasoning"):
        al.cite(llama, CHAT, "<think>It says")


@given(st.text("ab .?\n\u3002\u6771\U0001f642", max_size=40))
def test_sentences_cover_a_text_once(text):
    pieces = [text[start:stop] for start, stop in sources.sentences(text)]
    assert "".join("".join(pieces).split()) == "".join(text.split())


def test_a_real_model_cites_what_it_read(pretrained):
    model = pretrained(SMOL)
    for method in (None, "removal-direct"):
        answer = "The ship was built in Bergen. The code is 4729."
        cited = al.cite(model, CHAT, answer, NOTES.replace("\n\n", " ").split(". "), method)
        assert cited.scores.argmax(1).tolist() == [2, 0]
    answers = ["Bergen", "The code is 4729", "Lisbon", "The code is 8815"]
    several = al.cite(model, [CHAT] * 4, answers, NOTES.split("\n\n"))
    assert al.calibrate(several, [0, 0, 1, 1]).recall == 1
    assert several[0].support > several[2].support


def test_the_command_and_the_run_give_the_calls_numbers(llama, saved, tmp_path, capsys):
    paths = [tmp_path / "a.txt", tmp_path / "b.md"]
    for path, text in zip(paths, NOTES.split("\n\n"), strict=True):
        path.write_text(text + "\r\n", "utf-8-sig")
    sentences = ["The vault code is 4729.", "Lunch is at noon.", "The ship was built in Bergen."]
    expected = al.cite(llama, CHAT, "[red]In Bergen.", sentences)
    asked = {"question": "Where was the ship built?", "answer": "[red]In Bergen."}
    command = ["cite", asked["question"], "--answer", asked["answer"], "--model", saved]
    command += [f"--context={path}" for path in paths]
    assert cli.main([*command, "--json", "--out", str(tmp_path / "page.html")]) == 0
    printed = json.loads(capsys.readouterr().out)
    assert (printed["sources"], printed["answer"]) == (sentences, asked["answer"])
    close(printed["scores"], expected.scores, 1e-4)
    assert cli.main(command) == 0
    assert "[red]In Bergen." in capsys.readouterr().out
    assert cli.main(["cite", "Who?", "--context", "missing.txt"]) == 1
    assert "is not a file" in capsys.readouterr().err

    rows = [asked | {"context": given} for given in (NOTES, NOTES.split("\n\n"), " ")]
    rows.append({"messages": [*CHAT, {"role": "assistant", "content": "In Bergen."}]})
    assert al.run(llama, rows, tmp_path / "out", method="cite", progress=False).failed == 1
    table = pandas.read_parquet(tmp_path / "out")
    for k in (0, 1):
        close(table.scores[k][0].tolist(), expected.scores[0], 1e-4)
    assert "context is blank" in table.error[2]
    assert list(table.sources[3]) == [*sentences, asked["question"]]
    with pytest.raises(al.AltiError, match="no column 'context'"):
        al.run(llama, [asked], tmp_path / "other", method="cite")
