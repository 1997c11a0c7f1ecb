"""What is explained equals what the library that owns the model returns."""

import pandas
import pytest
import tiny
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny import close, total

import alti_lens as al

TOKENS = tiny.ids(7)
PAIR = "Ann Lives in Oslo", "The dog barks at Bob"


@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": ["q_proj", "lm_head"]},
        {"layer_replication": [(0, 2), (1, 3)]},
        {"target_modules": ["v_proj", "o_proj"], "use_dora": True},
    ],
)
def test_an_adapters_folder_is_what_peft_loads(options, tmp_path):
    peft = pytest.importorskip("peft")
    tiny.hugging_face("llama", tie_word_embeddings=True).save_pretrained(tmp_path / "base")
    base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    config = peft.LoraConfig(r=2, task_type="CAUSAL_LM", init_lora_weights=False, **options)
    tuned = peft.get_peft_model(base, config).eval()
    tuned.save_pretrained(tmp_path / "adapter")
    why = al.alti_logit(al.load(tmp_path / "adapter", device="cpu"), TOKENS, 5)
    close(total(why), tiny.logits(tuned, TOKENS)[-1, 5], 1e-3)


@settings(max_examples=8)
@given(
    pooling=st.sampled_from(["mean", "cls", "lasttoken"]),
    steps=st.lists(st.sampled_from(["Dense", "Normalize", "LayerNorm"]), max_size=3),
    prompt=st.sampled_from([None, "query"]),
    width=st.sampled_from([None, 8]),
)
def test_an_embedder_is_what_encode_gives(folder, tmp_path_factory, pooling, steps, prompt, width):
    library = pytest.importorskip("sentence_transformers")
    from sentence_transformers.sentence_transformer import modules

    made = {"Dense": lambda: modules.Dense(32, 32), "LayerNorm": lambda: modules.LayerNorm(32)}
    parts = [modules.Transformer(folder("bert")), modules.Pooling(32, pooling)]
    parts += [made.get(step, modules.Normalize)() for step in steps]
    chosen = {"prompts": {"query": "query: "}, "default_prompt_name": prompt, "truncate_dim": width}
    embedder = library.SentenceTransformer(modules=parts, device="cpu", **chosen).eval()
    embedder.save(str(path := tmp_path_factory.mktemp("embedder")))
    a, b = embedder.encode(list(PAIR), convert_to_tensor=True)
    for model in (embedder, al.load(path, device="cpu")):
        close(total(al.alti_logit(model, PAIR)), torch.cosine_similarity(a, b, 0), 1e-4)
        close(total(al.alti_logit(model, list(PAIR), direction=b.clone())[0]), a @ b, 1e-3)
    al.run(model, [dict(zip(("text", "pair"), PAIR, strict=True))], path / "run", progress=False)
    close(torch.cosine_similarity(a, b, 0), pandas.read_parquet(path / "run").logit[0], 1e-4)
    embedder.max_seq_length = 5
    with pytest.raises(al.AltiError, match="reads only the first 5"):
        al.alti_logit(embedder, PAIR)


@pytest.mark.parametrize("text", ["Ann-Marie O'Neil left New York for the U.N. in Genève."])
def test_entities_are_the_pipelines(pretrained, text):
    model = pretrained("dslim/bert-base-NER")
    how = {"tokenizer": model.tokenizer, "aggregation_strategy": "first", "device": "cpu"}
    pipe = transformers.pipeline("token-classification", model, **how)
    expected = [f"{one['entity_group']}: {text[one['start'] : one['end']]}" for one in pipe(text)]
    assert [why.answer for why in al.alti_logit(pipe, text)] == expected


def pipeline(task, path, **options):
    return transformers.pipeline(task, path, device="cpu", **options)


def test_a_zero_shot_pipeline_takes_a_pair_and_no_single_text(folder):
    labels = {0: "contradiction", 1: "neutral", 2: "entailment"}
    pipe = pipeline("zero-shot-classification", folder("bert_classifier"))
    pipe.model.config.update({"id2label": labels, "label2id": {v: k for k, v in labels.items()}})
    pair = PAIR[0], "This example is travel."
    low, high = (al.alti_logit(pipe, pair, label).logit for label in (0, 2))
    close(torch.tensor(float(high - low)).sigmoid(), pipe(PAIR[0], ["travel"])["scores"][0], 1e-4)
    with pytest.raises(al.AltiError, match="hypothesis"):
        al.alti_logit(pipe, PAIR[0])


def test_a_pipeline_with_a_prefix_is_refused(folder):
    with pytest.raises(al.AltiError, match="prefix='Note: '"):
        al.alti(pipeline("text-generation", folder("gpt2"), prefix="Note: "), PAIR[0])


def test_a_pipeline_with_its_own_preprocessing_is_refused(folder):
    class Shouting(transformers.TextGenerationPipeline):
        def preprocess(self, text, **options):
            return super().preprocess(text.upper(), **options)

    with pytest.raises(al.AltiError, match="Shouting builds"):
        al.alti(pipeline("text-generation", folder("gpt2"), pipeline_class=Shouting), PAIR[0])


def test_an_extracted_answer_is_cut_from_its_context(pretrained):
    reader = pretrained("distilbert/distilbert-base-cased-distilled-squad")
    pair = "What was the fare?", "It was a long way. [SEP] The fare was £3,400.25 that year."
    assert al.alti_logit(reader, pair).answer.endswith("3,400.25")


def test_each_label_of_a_multi_label_head_has_its_own_probability():
    model = tiny.hugging_face("bert_classifier", problem_type="multi_label_classification")
    why = al.alti_logit(model, TOKENS, 1, metric="logprob")
    close(why.logit, tiny.logits(model, TOKENS)[1].sigmoid().log(), 1e-4)


@pytest.mark.parametrize("pooling", ["mean", "lasttoken"])
def test_a_decoder_embedder_pools_no_padding(folder, pooling):
    library = pytest.importorskip("sentence_transformers")
    from sentence_transformers.sentence_transformer import modules

    parts = [modules.Transformer(folder("llama")), modules.Pooling(32, pooling)]
    embedder = library.SentenceTransformer(modules=parts, device="cpu").eval()
    texts = ["Rain.", "It rains on most days of the year."]
    vectors = embedder.encode(texts, convert_to_tensor=True).clone()
    whys = al.attribute(embedder, texts, direction=vectors[0], method="frozen-linear")
    close(whys.stack("logit"), vectors @ vectors[0], 1e-3)
