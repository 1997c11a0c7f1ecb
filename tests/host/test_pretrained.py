"""Real models and real tokenizers."""

import pytest
import tiny
import torch
from tiny import close, same_numbers, total

import alti_lens as al
from alti_lens.host.load import by_name

TEXT = "The keys to the cabinet"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


@pytest.mark.parametrize(
    "name", ["gpt2", "EleutherAI/pythia-70m", pytest.param(SMOL, marks=tiny.needs_bridge)]
)
def test_parts_sum_to_the_logit_and_a_batch_equals_its_rows(pretrained, name):
    model = pretrained(name)
    why = al.alti_logit(model, TEXT, " are", " is")
    assert why.token_ids == model.to_tokens(TEXT)[0].tolist()
    assert why.str_tokens == model.to_str_tokens(TEXT)
    logits = tiny.logits(model, why.token_ids)[-1]
    close(total(why), logits[why.answer_id] - logits[why.incorrect_id], 1e-3)
    close(total(al.alti_logit(model, TEXT)), logits.max(), 1e-3)
    same_numbers(
        al.alti_logit(model, [TEXT + " of the old house", TEXT], " are", " is")[1], why, 2e-4
    )


def test_bos_follows_the_model_and_is_never_doubled(gpt2):
    default, bare = al.alti(gpt2, TEXT), al.alti(gpt2, TEXT, prepend_bos=False)
    assert (default.info.bos, bare.info.bos) == (True, False)
    assert default.token_ids == [50256, *bare.token_ids]
    assert al.alti(gpt2, "<|endoftext|>" + TEXT) == default
    with pytest.raises(al.AltiError, match="used as given"):
        al.alti(gpt2, bare.token_ids, prepend_bos=True)


@pytest.mark.parametrize("side", ["left", "right"])
def test_the_hosts_own_padding_changes_nothing(gpt2, monkeypatch, side):
    texts = ["Hello", TEXT]
    expected = al.alti(gpt2, texts)
    monkeypatch.setattr(gpt2.tokenizer, "padding_side", side)
    assert al.alti(gpt2, texts) == expected == al.alti(gpt2, gpt2.to_tokens(texts))


def test_a_target_gives_a_result_for_each_of_its_tokens(gpt2):
    assert [why.answer for why in al.alti_logit(gpt2, TEXT, target=" Eiffel")] == [
        " E",
        "iff",
        "el",
    ]


@tiny.needs_bridge
def test_a_chat_answer_relies_on_the_passage_that_holds_it(pretrained):
    model = pretrained(SMOL)
    useful, idle = "The vault code is zebra.", "Lunch is served in the hall."
    chat = [{"role": "user", "content": f"{useful} {idle} What is the vault code?"}]
    said = al.alti_plus(model, chat, max_new_tokens=4)
    logits = tiny.logits(model, said.token_ids + said.target_ids)
    assert logits[-5:-1].argmax(-1).tolist() == said.target_ids
    out = al.alti_plus(model, chat, "It is zebra.")
    expected = model.tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    assert "".join(out.str_tokens) == expected
    assert out.share(useful).mean() > 1.5 * out.share(idle).mean()


def test_a_classifier_has_its_real_head(pretrained):
    from transformers import AutoModelForSequenceClassification

    theirs = AutoModelForSequenceClassification.from_pretrained(SST2, attn_implementation="eager")
    text = "a gorgeous, witty film."
    why = al.alti_logit(pretrained(SST2), text, "POSITIVE", "NEGATIVE")
    logits = tiny.logits(theirs, why.token_ids)
    close(total(why), logits[1] - logits[0], 1e-3)
    same_numbers(al.alti_logit(theirs, text, 1, 0), why)
    assert not hasattr(theirs, "tokenizer")


def test_a_masked_word_is_found_and_explained(pretrained):
    model = pretrained("google-bert/bert-base-uncased")
    why = al.alti_logit(model, "The keys to the cabinet [MASK] here.", "are", "is")
    logits = tiny.logits(model, why.token_ids)[6]
    close(total(why), logits[why.answer_id] - logits[why.incorrect_id], 1e-3)
    assert why.top(1)[0].token == "keys"
    with pytest.raises(al.AltiError, match="0 mask tokens"):
        al.alti_logit(model, TEXT)
    with pytest.raises(al.AltiError, match="not in the vocabulary"):
        al.alti_logit(model, "a [MASK]", "\N{SNOWMAN}")


def test_a_translation_is_aligned_and_a_detached_one_scores_higher(pretrained):
    model = pretrained("google-t5/t5-small")
    source = "translate English to German: The house is small."
    good, detached = al.alti_plus(
        model, [source] * 2, ["Das Haus ist klein.", "Der Zug kommt spät."]
    )
    links = {link.target_word: link.source_word for link in good.alignments()}
    assert (links["Haus"], links["klein."]) == ("house", "small.")
    threshold = al.calibrate([good, detached], [0, 1]).threshold
    assert [out.hallucination(threshold).flagged for out in (good, detached)] == [False, True]
    why = al.alti_logit(model, source, "Haus", prefix="Das")
    assert why.top(1)[0].token == " house"


@pytest.mark.parametrize("family", ["bert_classifier", "xlm_roberta", "marian", "t5"])
def test_load_reads_a_folder_and_keeps_its_head(tmp_path, family):
    plain = tiny.hugging_face(family)
    plain.save_pretrained(tmp_path)
    model, tokens = al.load(tmp_path, device="cpu"), tiny.ids(6)
    decoder = tokens if family in tiny.TRANSLATORS else None
    close(tiny.logits(model, tokens, decoder), tiny.logits(plain, tokens, decoder))
    assert al.alti_logit(model, tokens, pos=0).info.weight_processing == ()


def test_load_blames_a_missing_package_and_not_the_name(tmp_path, monkeypatch):
    def lacking(*_, **__):
        raise ModuleNotFoundError("No module named 'tiktoken'")

    tiny.hugging_face("gpt2").save_pretrained(tmp_path)
    monkeypatch.setattr("transformers.GPT2LMHeadModel.from_pretrained", lacking)
    with pytest.raises(al.AltiError, match=r"needs a package.*tiktoken.*pip check"):
        al.load(tmp_path)


def test_load_refuses_what_it_cannot_load(tmp_path):
    with pytest.raises(al.AltiError, match=r"Could not load.*give a folder"):
        al.load(tmp_path / "missing")
    with pytest.raises(al.AltiError, match="float32"):
        al.load(tmp_path, dtype="int8")
    with pytest.raises(al.AltiError, match="Try 'cpu'"):
        al.load(tmp_path, device="abacus")
    model = tiny.hugging_face("bert")
    model.config.save_pretrained(tmp_path)
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    with pytest.raises(al.AltiError, match="safetensors"):
        al.load(tmp_path)


def test_scores_too_large_for_float32_are_the_same_under_sdpa():
    import transformers

    def loaded(how):
        return transformers.AutoModelForCausalLM.from_pretrained(
            "EleutherAI/pythia-70m", dtype=torch.float32, attn_implementation=how
        )

    text = " ".join(f"Room {k} has {k * 7 % 13} keys." for k in range(30))
    models = loaded("sdpa"), loaded("eager")
    for verb in (al.alti, al.alti_logit):
        same_numbers(*(verb(model, text) for model in models), 1e-4)
    why = al.alti_logit(models[1], text)
    close(total(why), tiny.logits(models[1], why.token_ids)[-1].max(), 1e-2)


@pytest.mark.parametrize("name", ["gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_a_commands_quick_load_gives_the_numbers_of_al_load(pretrained, name):
    plain = by_name(name, "cpu", for_one_call=True)
    whys = [al.alti_logit(m, "The keys to the cabinet", " are") for m in (plain, pretrained(name))]
    assert whys[0].token_ids == whys[1].token_ids
    torch.testing.assert_close(whys[0].scores, whys[1].scores, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(
    ("name", "bos"),
    [
        ("gpt2", "<|endoftext|>"),
        ("EleutherAI/pythia-70m", "<|endoftext|>"),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", None),
    ],
)
def test_a_loaded_model_gets_only_a_bos_that_it_was_trained_with(pretrained, name, bos):
    model = pretrained(name)
    why = al.alti_logit(model, "The keys to the cabinet")
    assert why.info.bos_token == bos
    assert why.str_tokens[0] == (bos or "The")
    if hasattr(model, "to_tokens"):
        assert model.to_tokens("The keys to the cabinet")[0].tolist() == why.token_ids


def test_results_with_other_first_tokens_do_not_subtract(gpt2):
    spans = {"subject": "keys"}
    first, second = (
        al.alti_logit(gpt2, "The keys to", " the", prepend_bos=bos).merge(spans)
        for bos in (True, False)
    )
    with pytest.raises(al.AltiError, match=r"different BOS tokens, '<\|endoftext\|>' and none"):
        first - second
