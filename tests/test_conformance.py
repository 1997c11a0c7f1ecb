"""Each function and method, under each condition, against its own plain case.

The subjects come from the registry, so a new method is covered without being named here.
"""

import copy
import functools
import json
import re

import conformance
import pandas
import pytest
import tiny
import torch
from conformance import ANSWER, CLEAN, CORRUPTED, INCORRECT, SHARED_START, SUBJECTS, numbers
from tiny import close

import alti_lens as al
from alti_lens import cli
from alti_lens.methods import registry
from alti_lens.request import memory

METHOD_OF_RUN = {"alti": "alti", "alti_logit": "alti-logit", "alti_plus": "alti-plus"}


def each(condition=lambda subject: True):
    return pytest.mark.parametrize("subject", filter(condition, SUBJECTS), ids=str)


def is_random(subject):
    return bool(subject.method) and subject.method.name == "random"


def has_answer(subject):
    return subject.takes("answer_tokens") and (not subject.method or subject.method.needs_answer)


def rounding(subject):
    """The share by which bfloat16 may move its numbers. Mixing two runs loses more."""
    subtracts = re.search(
        "erasure|activation-patching|removal|delete|evaluate_circuit", str(subject)
    )
    return 0.4 if subtracts else 0.1


@functools.cache
def model(host="plain"):
    return getattr(conformance, host)()


@functools.cache
def plain_case(subject, row=0):
    return subject(model(), row)


def agrees(found, expected, share=1e-3):
    """The two differ by no more than this share of the expected numbers' size."""
    assert expected.any()
    assert (torch.as_tensor(found) - expected).norm() <= share * expected.norm()


@pytest.fixture(scope="module")
def saved_model(tmp_path_factory):
    path = tmp_path_factory.mktemp("model")
    conformance.plain().save_pretrained(path)
    tokenizer = copy.deepcopy(conformance.tokenizer())
    tokenizer.chat_template = "<s>{{ messages[-1].content | replace('\\n\\n', ' ') }}"
    tokenizer.save_pretrained(path)
    return str(path)


@each()
@pytest.mark.parametrize("host", [make.__name__ for make in tiny.HOSTS])
def test_on_each_host(subject, host):
    agrees(numbers(subject(model(host))), numbers(plain_case(subject)))


@each(lambda subject: subject.function != "qk" and not is_random(subject))
def test_in_a_batch(subject):
    batch, rows = subject(model(), slice(None)), [numbers(plain_case(subject, k)) for k in (0, 1)]
    if subject.averages:
        agrees(numbers(batch), sum(rows) / 2)
    else:
        agrees(torch.cat([*map(numbers, batch)]), torch.cat(rows))


@each(lambda subject: subject.function == "cite" and not is_random(subject))
def test_in_passes_of_few_tokens(subject):
    agrees(numbers(subject(model(), batch_tokens=4)), numbers(plain_case(subject)))


def command_line_method(subject):
    """The name by which `run` and `explain` know a subject, if they do."""
    if subject.function == "attribute":
        return subject.method.name
    return METHOD_OF_RUN.get(subject.function)


@each(lambda subject: command_line_method(subject) or str(subject) == "cite-removal")
def test_through_run(subject, tmp_path):
    method = command_line_method(subject) or "cite"
    cells = {"answer": ANSWER, "incorrect": INCORRECT}
    if method in ("alti-plus", "cite"):
        cells = {"target" if method == "alti-plus" else "answer": ANSWER + INCORRECT}
    al.run(model(), [{"text": CLEAN[0], **cells}], tmp_path, method=method, progress=False)
    (row,) = pandas.read_parquet(tmp_path).itertuples()
    assert pandas.isna(row.error)
    agrees(
        torch.tensor([*map(list, row.scores)] if method == "cite" else row.scores).flatten(),
        numbers(plain_case(subject)),
    )


@each(command_line_method)
def test_by_the_explain_command(subject, saved_model, capsys):
    method = command_line_method(subject)
    flags = {"alti": [], "alti-plus": ["--target", ANSWER + INCORRECT]}
    flags = flags.get(method, ["--answer", ANSWER, "--incorrect", INCORRECT])
    line = ["explain", CLEAN[0], "--method", method, *flags, "--no-chat"]
    assert cli.main([*line, "--model", saved_model, "--json"]) == 0
    agrees(json.loads(capsys.readouterr().out)["scores"], numbers(plain_case(subject)))


@each(lambda subject: subject.function == "circuit" and not subject.variant)
@pytest.mark.parametrize("start", ["", SHARED_START], ids=["one token", "two tokens"])
def test_by_the_circuit_command(subject, start, saved_model, tmp_path, capsys):
    answers = start + ANSWER, start + INCORRECT
    row = dict(
        zip(
            ("clean", "corrupted", "answer", "incorrect"),
            (CLEAN[0], CORRUPTED[0], *answers),
            strict=True,
        )
    )
    (tmp_path / "task.json").write_text(json.dumps([row]))
    line = ["circuit", str(tmp_path / "task.json"), "--method", subject.method.name]
    assert cli.main([*line, "--model", saved_model, "--json"]) == 0
    expected = al.circuit(model(), *row.values(), method=subject.method.name).top(20)
    found = [edge["score"] for edge in json.loads(capsys.readouterr().out)["edges"]]
    agrees(found, torch.tensor([edge.score for edge in expected]))


@each(lambda subject: subject.function == "cite")
def test_by_the_cite_command(subject, saved_model, tmp_path, capsys):
    context, question = "ba de fi go.", "ba la me ni"
    (tmp_path / "notes.txt").write_text(context)
    line = ["cite", question, "--context", str(tmp_path / "notes.txt"), "--answer", "po"]
    assert cli.main([*line, "--method", subject.method.name, "--model", saved_model, "--json"]) == 0
    chat = [{"role": "user", "content": f"{context}\n\n{question}"}]
    expected = al.cite(al.load(saved_model), chat, "po", [context], subject.method.name)
    agrees(json.loads(capsys.readouterr().out)["scores"], expected.scores)


@each()
def test_on_two_devices(subject, shared, monkeypatch):
    monkeypatch.syspath_prepend(shared / "cases")
    from standin import standin

    agrees(standin.call(conformance.on_two_devices, str(subject)), numbers(plain_case(subject)))


@each()
def test_under_autocast(subject):
    expected = numbers(plain_case(subject))  # It is cached, so autocast must not reach it.
    with torch.autocast("cpu", torch.bfloat16):
        agrees(numbers(subject(model())), expected, rounding(subject))


@each()
def test_in_bfloat16(subject):
    agrees(
        numbers(subject(conformance.plain().bfloat16())),
        numbers(plain_case(subject)),
        rounding(subject),
    )


@each()
def test_in_inference_mode(subject):
    with torch.inference_mode():
        agrees(numbers(subject(model())), numbers(plain_case(subject)))


@each()
def test_no_tensor_of_a_result_keeps_the_models_graph(subject):
    with_biases = tiny.hugging_face("gpt2", vocab_size=len(conformance.tokenizer()))
    with_biases.tokenizer = conformance.tokenizer()
    fields = vars(subject(with_biases.requires_grad_())).items()
    assert not [name for name, value in fields if getattr(value, "requires_grad", False)]


@each()
def test_with_fused_norms(subject):
    agrees(numbers(subject(model("with_fused_norms"))), numbers(plain_case(subject)))


@each(lambda subject: subject.takes("at"))
def test_by_the_logit_lens_of_the_last_layer(subject):
    agrees(numbers(subject(model(), at=conformance.LAST_STREAM)), numbers(plain_case(subject)))


def cancels_a_shared_token(subject):
    """Erasure reads a probability, and a mean is over prompts that lack the shared token."""
    return getattr(subject.method, "name", "") != "erasure" and subject.variant != "mean"


@each(lambda subject: has_answer(subject) and cancels_a_shared_token(subject))
def test_answers_that_share_their_first_token(subject):
    """That token cancels, which leaves the contrast of single tokens after a longer prompt."""
    long = subject(model(), answers=(SHARED_START + ANSWER, SHARED_START + INCORRECT))
    short = subject(model(), suffix=SHARED_START)
    if subject.function == "compare":  # The last group is the rest, where the shared token counts.
        agrees(long.token_scores[:, :-1], short.token_scores[:, :-1])
        close(long.head_scores.nan_to_num(0), short.head_scores.nan_to_num(0), 1e-4)
    elif subject.averages or subject.function == "graph":
        agrees(numbers(long), numbers(short))
    else:  # Value support has a term of its own at the explained position.
        agrees(long.scores[:-1], short.scores[:-2])


@each(lambda subject: subject.takes("answer_tokens") and not has_answer(subject))
def test_a_long_answer_changes_nothing_where_the_answer_is_ignored(subject):
    long = subject(model(), answers=(ANSWER + SHARED_START, INCORRECT + ANSWER + SHARED_START))
    agrees(numbers(long), numbers(plain_case(subject)))


# A graph's scores are not linear in the objective. Its own tests sum its edges.
@each(lambda subject: subject.takes("target") and has_answer(subject) and str(subject) != "graph")
def test_a_lone_long_answer_is_the_sum_over_its_tokens(subject):
    answer = ANSWER + SHARED_START + INCORRECT
    long, total = (
        subject(model(), answers=[answer]),
        subject(model(), answers=[], target=answer).sum(),
    )
    agrees(long.scores, total.scores[:-2])
    close(long.from_answer, total.scores[-2:].sum(), 1e-4)


@each()
def test_with_too_little_memory(subject, monkeypatch):
    monkeypatch.setattr(memory, "_NEGLIGIBLE_BYTES", 0)
    monkeypatch.setattr(memory, "available", lambda device: 100)
    if is_random(subject) and subject.function != "cite":  # It runs no model.
        agrees(numbers(subject(model())), numbers(plain_case(subject)))
    else:
        with pytest.raises(al.AltiError, match=r"needs about .* of memory"):
            subject(model())


@each()
def test_saved_and_read(subject, tmp_path):
    plain_case(subject).save(tmp_path / "result.safetensors")
    assert al.read(tmp_path / "result.safetensors") == plain_case(subject)


@each()
@pytest.mark.filterwarnings("ignore:This difference is of results that differ in their weights")
def test_subtracted_and_drawn(subject):
    result, other = plain_case(subject), subject(tiny.randomise(conformance.plain(), 1))
    close(numbers(result - other), numbers(result) - numbers(other))
    for one in (result, result - other):
        assert one.to_svg().startswith("<svg")
        assert "<script" in one.to_html(interactive=True)


@each(lambda subject: subject.function == "attribute")
def test_a_bos_scores_nothing(subject):
    assert plain_case(subject).str_tokens[0] == "<s>"
    assert plain_case(subject).scores[0] == 0


@each(lambda subject: subject.method and not subject.variant)
def test_an_option_that_the_method_does_not_read_is_refused(subject):
    options = {"steps": 3, "seed": 1, "trials": 1, "patching": "denoising"}
    unread = [
        name for name in options if subject.takes(name) and name not in subject.method.options
    ]
    for name in unread:
        with pytest.raises(al.AltiError, match=f"{name}= is for the method"):
            subject(model(), **{name: options[name]})
    for name in subject.method.options.keys() & filter(subject.takes, options):
        assert not numbers(subject(model(), **{name: options[name]})).equal(
            numbers(plain_case(subject))
        )


OTHER_KINDS = {"encoder": "bert", "encoder-decoder": "t5"}


@pytest.mark.parametrize("kind", OTHER_KINDS)
@pytest.mark.parametrize("function", conformance.FUNCTIONS)
def test_a_function_takes_the_kinds_of_model_that_the_registry_says(function, kind):
    clean, corrupted = tiny.ids(6).tolist(), tiny.ids(6, 1).tolist()
    arguments = {
        "alti": [clean],
        "routes": [clean],
        "alti_plus": [clean, [5, 6]],
        "cite": [clean, [5, 6]],
        "qk": [clean, "L1H1"],
        "circuit": [clean, corrupted, 5, 6],
        "compare": [clean, corrupted, 5, 6],
        "evaluate_circuit": [[], clean, corrupted, 5, 6],
    }.get(function, [clean, 5, 6])
    options = {"src": 1} if function == "qk" else {}
    if kind == "encoder" and function not in ("alti", "alti_plus", "cite", "qk"):
        options["pos"] = 2
    call = functools.partial(
        getattr(al, function), tiny.hugging_face(OTHER_KINDS[kind]), *arguments, **options
    )
    if kind in registry.FUNCTIONS[function].kinds:
        assert numbers(call()).any()
    else:
        with pytest.raises(al.AltiError, match=r"decoder|is an encoder"):
            call()
