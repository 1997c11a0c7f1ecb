"""Text becomes the tokens that the model's tokenizer would give it, in its place."""

import warnings

import numpy
import pytest
import tiny
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from tiny import close, same_numbers

import alti_lens as al

SOURCE = "translate English to German: The house is small."
QUESTION = [{"role": "user", "content": "Where are the keys?"}]
TEXTS = ["Die Lehrerin kam, weil die Türen offen standen.", "Unbelievably, it's 1,024 (or more)!"]


@pytest.mark.parametrize("family", ["gpt2", "llama", "t5"])
@given(st.sampled_from(TEXTS), st.integers(1, 9))
def test_an_answer_is_the_token_that_follows_its_context(small, family, text, cut):
    model = small(family)
    ids = model.tokenizer(text, add_special_tokens=False)["input_ids"]
    before, both = (model.tokenizer.decode(ids[:k]) for k in (cut, cut + 1))
    if (
        both.strip() == before.strip()
        or model.tokenizer.encode(before, add_special_tokens=False) != ids[:cut]
    ):
        return
    answer = both[len(before) :]
    if family == "t5":
        why = al.alti_logit(model, SOURCE, answer, prefix=before)
    else:
        why = al.alti_logit(model, before, answer)
        assert al.alti_plus(model, before, text[len(before) :]).target_ids == ids[cut:]
    assert why.answer_id == ids[cut]


def test_an_answer_that_would_merge_or_split_is_still_one_token(small):
    model = small("t5")
    for prefix, answer, token in [
        ("Das", "Haus", " Haus"),
        ("The key", "s", "s"),
        ("", "Das", " Das"),
    ]:
        assert al.alti_logit(model, SOURCE, answer, prefix=prefix).answer == token


def test_a_masked_word_has_the_space_that_its_mask_has(small):
    model = small("roberta")
    for text, answer, token in [
        ("The keys <mask> here", "are", " are"),
        ("The keys <mask> here", " are", " are"),
        ("<mask> keys are here", "The", "The"),
        ("It is un<mask>", "able", "able"),
    ]:
        assert al.alti_logit(model, text, answer).answer == token


def test_a_classifier_is_read_at_its_first_token_even_with_a_mask(small):
    assert al.alti(small("bert_classifier"), "a [MASK] film").pos == 0


@pytest.mark.parametrize("family", ["gpt2", "llama", "bert_classifier"])
@given(st.integers(1, 3), st.booleans(), st.sampled_from([list, torch.tensor, numpy.array]))
def test_padding_gives_the_rows_own_result_or_is_refused(small, family, count, left, form):
    model = small(family)
    pad = model.tokenizer.pad_token_id
    if pad is None:
        pytest.skip("only TransformerLens gives this tokenizer a pad token")
    ids = al.alti(model, "The dog").token_ids
    padded = [pad] * count + ids if left else ids + [pad] * count
    if pad == model.tokenizer.eos_token_id and (not left or pad == ids[0]):
        with pytest.raises(al.AltiError, match="attention_mask"):
            al.alti_logit(model, form([padded]))
    else:
        same_numbers(al.alti_logit(model, form([padded]))[0], al.alti_logit(model, ids))
    real = torch.tensor([0] * count * left + [1] * len(ids) + [0] * count * (not left))
    for mask in (real, real.bool(), real.float().log(), (1 - real) * torch.finfo().min):
        batch = al.alti_logit(model, form([padded]), attention_mask=mask[None])
        same_numbers(batch[0], al.alti_logit(model, ids))


def test_zeros_that_may_be_padding_are_refused(small):
    with pytest.raises(al.AltiError, match="attention_mask"):
        al.alti(small("gpt2"), [[464, 3290, 318], [464, 3290, 0]])


def test_a_target_loses_what_generate_puts_around_it(small):
    assert al.alti_plus(small("t5"), SOURCE, [1, 644, 1, 0]).target_ids == [644, 1]
    assert len(al.alti_logit(small("t5"), SOURCE, target=[644, 1, 0])) == 2
    assert al.alti_plus(small("gpt2"), [464, 3290], [464, 3290, 318, 13]).target_ids == [318, 13]


def test_a_chats_last_reply_is_its_target(small):
    model, chat = small("llama"), [*QUESTION, {"role": "assistant", "content": "On the table."}]
    out = al.alti_plus(model, chat)
    assert out == al.alti_plus(model, QUESTION, "On the table.")
    assert al.alti_logit(model, chat) == al.alti_logit(model, QUESTION, target="On the table.")
    assert al.alti(model, chat).token_ids == out.token_ids + out.target_ids
    with pytest.raises(al.AltiError, match="leave target= out"):
        al.alti_plus(model, chat, "Here.")


def test_a_templates_options_and_errors(small, monkeypatch):
    model = small("llama")
    template = "{{ raise_exception('No system role') if messages[0].role == 'system' }}"
    template += "{{ 'think' if deep }} ok"
    monkeypatch.setattr(model.tokenizer, "chat_template", template)
    assert "".join(al.alti(model, QUESTION, chat_options={"deep": True}).str_tokens) == "think ok"
    with pytest.raises(al.AltiError, match="No system role"):
        al.alti(model, [{"role": "system", "content": "Be brief."}])


@pytest.mark.skipif(transformers.__version__ < "5", reason="it cannot be built without its files")
def test_the_source_is_tagged_with_its_language():
    tokenizer = transformers.NllbTokenizer()
    model = tiny.hugging_face("m2m100", vocab_size=len(tokenizer))
    model.tokenizer = tokenizer
    options = {"target_language": "eng_Latn"}
    out = al.alti_plus(
        model,
        "Haus",
        [tokenizer.convert_tokens_to_ids("eng_Latn"), 2],
        source_language="deu_Latn",
        **options,
    )
    assert (out.str_tokens[0], out.target_tokens[0]) == ("deu_Latn", "eng_Latn")
    assert tokenizer.src_lang == "eng_Latn"
    with pytest.raises(al.AltiError, match="source_language"):
        al.alti_plus(model, "Haus", [tokenizer.convert_tokens_to_ids("eng_Latn"), 2], **options)
    with pytest.raises(al.AltiError, match="not among"):
        al.alti_plus(
            model,
            "Haus",
            [tokenizer.convert_tokens_to_ids("eng_Latn"), 2],
            source_language="German",
            **options,
        )


def test_a_tokenizers_own_opening_is_kept(small, monkeypatch):
    from tokenizers.processors import TemplateProcessing

    model = small("llama")
    tokenizer = transformers.AutoTokenizer.from_pretrained(model.tokenizer.name_or_path)
    opening = [("<repo_name>", 3), ("<reponame>", 4)]
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(
        "<repo_name> <reponame> $A", special_tokens=opening
    )
    monkeypatch.setitem(vars(model), "tokenizer", tokenizer)
    monkeypatch.setitem(vars(model), "_tokenizer", tokenizer)
    assert al.alti(model, "The dog").token_ids == tokenizer("The dog")["input_ids"]
    assert al.alti(model, "The dog", prepend_bos=False).token_ids[0] > 4


@pytest.mark.parametrize("family", ["gpt2", "t5"])
def test_a_huge_text_is_refused_before_all_of_it_is_tokenised(small, family, monkeypatch):
    model, sizes = small(family), []
    real = type(model.tokenizer).__call__

    def counting(self, text=None, **options):
        sizes.append(len(text or ""))
        return real(self, text, **options)

    monkeypatch.setattr(type(model.tokenizer), "__call__", counting)
    with pytest.raises(al.AltiError, match="far more than"):
        al.alti_logit(model, "a b " * 10_000_000)
    assert max(sizes) <= 50_000
    assert sum(sizes) < 3_000_000


def test_relative_and_stretched_positions_have_no_fixed_limit():
    model, ids = tiny.hugging_face("t5", n_positions=16), tiny.ids(60)
    close(al.alti_logit(model, ids).logit, tiny.logits(model, ids, [1])[-1].max(), 1e-4)
    if tiny.HAS_BRIDGE:
        rope = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": tiny.N_CTX}
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            model = tiny.bridge("llama", rope_scaling=rope)
        close(al.alti_logit(model, ids).logit, tiny.logits(model, ids)[-1].max(), 1e-4)


@pytest.mark.parametrize("setting", ["suppress_tokens", "begin_suppress_tokens", "bad_words_ids"])
def test_the_checkpoints_settings_do_not_change_the_greedy_output(setting):
    model, ids = tiny.hugging_face("bart"), tiny.ids(6)
    greedy = al.alti_plus(model, ids, max_new_tokens=3).target_ids
    setattr(model.generation_config, setting, [greedy[:1]] if "bad" in setting else greedy[:1])
    assert al.alti_plus(model, ids, max_new_tokens=3).target_ids == greedy
    assert getattr(model.generation_config, setting)


def test_no_view_shows_a_split_character_as_unknown(small):
    whys = al.alti_logit(small("gpt2"), "I ate 東", target=" 🍕")
    assert whys[0].answer.startswith(" \\xf0\\x9f")
    for result in (whys, al.alti_plus(small("gpt2"), "東", " 🍕"), al.alti(small("gpt2"), "🍕")):
        assert "\ufffd" not in result.to_html() + result.to_svg()
