"""Models as people hold them: with adapters, quantised, offloaded; and those that are refused."""

import json

import pytest
import tiny
import torch
import transformers
from tiny import close

import alti_lens as al

TOKENS = tiny.ids(9)


def with_lora(model, **options):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False, **options)
    return peft.get_peft_model(model, config).eval()


@pytest.mark.parametrize(
    ("family", "task"), [("llama", "CAUSAL_LM"), ("bert_classifier", "SEQ_CLS")]
)
def test_an_adapter_as_an_object_and_as_a_folder(family, task, tmp_path):
    tiny.hugging_face(family).save_pretrained(tmp_path / "base")
    base = getattr(transformers, tiny.FAMILIES[family][0]).from_pretrained(tmp_path / "base")
    before = al.alti_logit(base, TOKENS, 1)
    model = with_lora(base, task_type=task)
    model.save_pretrained(tmp_path / "adapter")
    assert al.load(model) is model
    why = al.alti_logit(model, TOKENS, 1)
    assert (why.scores - before.scores).abs().max() > 1e-3
    close(
        tiny.total(why),
        tiny.logits(model, TOKENS).view(-1, 3 if "bert" in family else 61)[-1, 1],
        1e-4,
    )
    with model.disable_adapter():
        close(al.alti_logit(model, TOKENS, 1).scores, before.scores, 1e-4)
    for same in (al.load(tmp_path / "adapter"), model.merge_and_unload()):
        close(al.alti_logit(same, TOKENS, 1).scores, why.scores, 1e-4)


def test_prompt_tuning_is_refused():
    peft = pytest.importorskip("peft")
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    with pytest.raises(al.AltiError, match="adds tokens"):
        al.alti(peft.get_peft_model(tiny.hugging_face("llama"), config).eval(), TOKENS)


@pytest.mark.parametrize("bits", [8, 4])
def test_quantised_weights(bits, tmp_path):
    pytest.importorskip("bitsandbytes")
    tiny.hugging_face("llama", hidden_size=64, intermediate_size=64).save_pretrained(tmp_path)
    options = {
        "quantization_config": transformers.BitsAndBytesConfig(**{f"load_in_{bits}bit": True})
    }
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, device_map="cpu", **options)
    why = al.alti_logit(model, TOKENS, 5)
    close(tiny.total(why), tiny.logits(model, TOKENS)[-1, 5], 1e-3)
    model.save_pretrained(tmp_path / "quantised")
    close(
        al.alti_logit(al.load(tmp_path / "quantised", device="cpu"), TOKENS, 5).scores,
        why.scores,
        0.05,
    )
    full = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    for layer, plain in zip(model.modules(), full.modules(), strict=True):
        if type(plain) is torch.nn.Linear:
            plain.weight.data = layer(torch.eye(plain.in_features)[None])[0].T.detach().float()
    close(al.alti_logit(full, TOKENS, 5).scores, why.scores, 0.1)


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma2", "bert"])
def test_offloaded_weights(family, tmp_path):
    import accelerate

    model = tiny.hugging_face(family)
    expected = al.alti_logit(model, TOKENS, 5, pos=3)
    accelerate.disk_offload(model, tmp_path, torch.device("cpu"))
    assert all(weight.is_meta for weight in model.parameters())
    tiny.same_numbers(al.alti_logit(model, TOKENS, 5, pos=3), expected, 1e-4)


def test_a_folder_of_a_decoder_loads_on_every_host(tmp_path):
    (model := tiny.hugging_face("llama")).save_pretrained(tmp_path)
    close(al.alti(al.load(tmp_path), TOKENS).layers, al.alti(model, TOKENS).layers, 1e-4)


def test_what_cannot_be_explained_says_why(tmp_path):
    def refusal(name):
        with pytest.raises(al.AltiError) as caught:
            al.load(tmp_path / name)
        assert "connection" not in str(caught.value)
        return str(caught.value)

    for name in ("vit", "whisper", "wav2vec2"):
        transformers.CONFIG_MAPPING[name]().save_pretrained(tmp_path / name)
        assert "images and sound" in refusal(name)
    tiny.hugging_face("gpt2").config.save_pretrained(tmp_path / "old")
    (tmp_path / "old" / "pytorch_model.bin").write_bytes(b"never opened")
    assert "only .bin weights" in refusal("old")
    (tmp_path / "old" / "config.json").write_text(json.dumps({"model_type": "newer"}))
    assert "does not know" in refusal("old")
    config = transformers.ViTConfig(hidden_size=8, num_hidden_layers=1, num_attention_heads=2)
    with pytest.raises(al.AltiError, match="images and sound"):
        al.alti(transformers.ViTModel(config).eval(), TOKENS)
