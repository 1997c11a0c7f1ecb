"""A chat is explained as transformers renders it, for templates of every shape."""

import json

import pandas
import pytest
import tiny
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from templates import TEMPLATES, by_template, chatting, say
from tiny import close

import alti_lens as al
from alti_lens import cli

pytestmark = pytest.mark.pretrained

# Each also occurs inside a marker, or is changed by some template.
TEXTS = st.sampled_from(["a", "in", "d", "user", "It is 7", 'Say "hi"\nthen go.', "Né à 東京"])
CALL = [{"type": "function", "function": {"name": "look", "arguments": {"for": "a"}}}]
on_each_template = pytest.mark.parametrize("shape", TEMPLATES)


@st.composite
def histories(draw):
    chat = [say("system", "Be brief.")] if draw(st.booleans()) else []
    for kind in draw(st.lists(st.sampled_from(["reply", "reasoning", "tool"]), max_size=2)):
        chat.append(say("user", draw(TEXTS)))
        if kind == "tool":
            chat += [{"role": "assistant", "tool_calls": CALL}, say("tool", draw(TEXTS))]
        thought = "<think>Hm.</think>" if kind == "reasoning" else ""
        chat.append(say("assistant", thought + draw(TEXTS)))
    return [*chat, say("user", draw(TEXTS))]


@on_each_template
@settings(max_examples=8)
@given(chat=histories(), reply=TEXTS, space=st.sampled_from(["", " "]))
def test_a_prompt_a_prefill_and_a_reply(shape, chat, reply, space):
    model = chatting(shape)
    prompt = by_template(model, chat, add_generation_prompt=True)
    why = al.alti_logit(model, chat, 5)
    assert why.token_ids == prompt
    close(why.logit, tiny.logits(model, prompt)[-1, 5], 1e-4)
    prefilled = [*chat, say("assistant", reply + space)]
    batch = al.alti_logit(model, [chat, prefilled], 5)
    assert batch[1].token_ids == by_template(model, prefilled, continue_final_message=True)
    out = al.alti_plus(model, [*chat, say("assistant", reply)])
    assert out.target_text.strip() == reply
    usual = model.tokenizer.decode(prompt).removesuffix("<think>")
    assert model.tokenizer.decode(out.token_ids).startswith(usual)


@on_each_template
@settings(max_examples=5)
@given(chat=histories(), reply=TEXTS)
def test_a_reward_model_reads_the_closed_chat(shape, chat, reply, tmp_path_factory):
    model, chat = (
        chatting(shape, "SequenceClassification", num_labels=1),
        [*chat, say("assistant", reply)],
    )
    own = tiny.logits(model, by_template(model, chat))[0]
    close(al.alti_logit(model, chat).logit, own, 1e-4)
    al.run(model, [{"messages": chat}], out := tmp_path_factory.mktemp("run"), progress=False)
    close(own, pandas.read_parquet(out).logit[0], 1e-4)


@on_each_template
def test_only_what_the_user_wrote_is_ranked_and_merged(shape):
    model = chatting(shape)
    chat = [say("system", "Be brief."), say("user", "Name a user")]
    why = al.alti_logit(model, chat, 5)
    written = {"Be", "brief", ".", "Name", "a", "user"}
    assert sorted(ranked.token.strip() for ranked in why.top(99)) == sorted(written)
    merged = why.merge("messages")
    close(
        merged.scores[merged.str_tokens.index("1: user")],
        why.scores[why._tokens.find("Name a user")].sum(),
    )
    from_ids = al.alti_logit(model, why.token_ids, 5)
    assert {ranked.token.strip() for ranked in from_ids.top(99)} == written


@pytest.mark.parametrize("said", ["<think>Hm.</think>Yes.", "Hm.</think>Yes."])
def test_reasoning_that_the_template_opens_and_drops_is_there_once(said):
    model = chatting("opens reasoning")
    out = al.alti_plus(model, [say("user", "Well?"), say("assistant", said)])
    assert model.tokenizer.decode(out.token_ids + out.target_ids).endswith(
        "\n<think>Hm.</think>Yes."
    )


@on_each_template
def test_a_tool_call_is_a_reply(shape):
    chat = [say("user", "Well?"), {"role": "assistant", "tool_calls": CALL}]
    assert al.alti_plus(chatting(shape), chat).target_text.strip().endswith('{"for": "a"}}]')


def test_a_templates_own_output_is_explained_as_its_chat():
    model, chat = chatting(), [say("user", "Well?")]
    options = {"add_generation_prompt": True, "return_dict": True, "return_tensors": "pt"}
    encoding = model.tokenizer.apply_chat_template(chat, **options)
    close(al.alti_logit(model, encoding, 5).scores, al.alti_logit(model, chat, 5).scores)


def test_the_tokenizer_may_come_from_an_argument_or_a_pipeline():
    model, chat = chatting(), [say("user", "Well?")]
    expected, bare = al.alti_logit(model, chat, 5), tiny.randomise(type(model)(model.config))
    pipe = transformers.pipeline("text-generation", bare, tokenizer=model.tokenizer, device="cpu")
    close(al.alti_logit(bare, chat, 5, tokenizer=model.tokenizer).scores, expected.scores)
    close(al.alti_logit(pipe, chat, 5).scores, expected.scores)


def test_a_tokenizers_padding_is_left_out():
    model = chatting()
    padded = model.tokenizer(["The keys to", "A"], padding=True, return_tensors="pt")
    close(al.alti(model, padded)[1].layers, torch.ones(3, 1, 1))


def test_the_tokens_of_one_text_are_not_taken_for_a_batch():
    with pytest.raises(al.AltiError, match="tokens of one text"):
        al.alti(chatting(), ["The", " keys"])


def test_audio_in_a_chat_is_refused():
    with pytest.raises(al.AltiError, match="'audio'"):
        al.alti(chatting(), [say("user", [{"type": "audio", "audio": "a.wav"}])])


def test_the_command_sends_a_question_as_a_chat(folder, small, capsys):
    arguments = ["explain", "Is it?", "--model", folder("llama"), "--json", "--answer"]
    assert cli.main([*arguments, "It"]) == 0
    expected = by_template(small("llama"), [say("user", "Is it?")], add_generation_prompt=True)
    assert json.loads(capsys.readouterr().out)["token_ids"] == expected
