"""Tiny random models that see pictures, each with its family's own processor."""

import functools

import numpy
import pytest
import torch
import transformers as hf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

Image = pytest.importorskip("PIL.Image")
FAMILIES = ("idefics3", "llava", "llava-padded", "gemma3", "qwen2_vl", "qwen2_5_vl")
IS_OLD = hf.__version__.startswith("4.")
TEMPLATE = (
    "<s>{% for m in messages %}<turn>{{ m.role }}\n{% for p in m.content %}"
    "{{ p.text if p.type == 'text' else 'PICTURE' }}{% endfor %}</s>{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
)
SIZES = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
TEXT = SIZES | {
    "vocab_size": 320,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "initializer_range": 0.2,
}
TEXT |= {"bos_token_id": 256, "eos_token_id": 257, "pad_token_id": 258}
VISION = SIZES | {"image_size": 32, "patch_size": 8, "initializer_range": 0.2}


def tokenizer(**named):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({letter: k for k, letter in enumerate(alphabet)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    tiles = [f"<row_{i}_col_{j}>" for i in range(1, 7) for j in range(1, 7)]
    core.add_special_tokens(
        ["<s>", "</s>", "<pad>", "<turn>", "<open>", "<close>", "<global-img>", *tiles]
    )
    ends = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"}
    names = ["input_ids", "attention_mask"]
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=core, extra_special_tokens=named, model_input_names=names, **ends
    )


def image_processor(family):
    """Return the class that needs no torchvision, which transformers 5 has renamed."""
    return getattr(hf, f"{family}ImageProcessor{'' if IS_OLD else 'Pil'}")


def parts(family):
    """Give a family's processor and config."""
    square = {"height": 32, "width": 32}
    if family == "idefics3":
        sizes = {"size": {"longest_edge": 96}, "max_image_size": {"longest_edge": 32}}
        processor = hf.Idefics3Processor(image_processor("Idefics3")(**sizes), tokenizer(), 4)
        given = {"text_config": TEXT | {"model_type": "llama"}, "pad_token_id": 258}
        return processor, "<image>", hf.Idefics3Config, given | {"vision_config": VISION}
    if family.startswith("llava"):
        pictures = image_processor("Llava")(
            size={"shortest_edge": 32}, crop_size=square, do_pad=family != "llava"
        )
        tokens = tokenizer(image_token="<image>")
        processor = hf.LlavaProcessor(pictures, tokens, 8, "default", num_additional_image_tokens=1)
        return processor, "<image>", hf.LlavaConfig, {"text_config": TEXT, "vision_config": VISION}
    if family == "gemma3":
        tokens = tokenizer(image_token="<image>", boi_token="<open>", eoi_token="<close>")
        processor = hf.Gemma3Processor(
            image_processor("Gemma3")(size=square), tokens, image_seq_length=16
        )
        text = TEXT | {"sliding_window": 24, "layer_types": ["sliding_attention", "full_attention"]}
        given = {"text_config": text, "vision_config": VISION, "mm_tokens_per_image": 16}
        return processor, "<open>", hf.Gemma3Config, given

    class StillsOnly(hf.Qwen2VLProcessor):
        """Its video processor would need torchvision."""

        def check_argument_for_proper_class(self, name, argument):
            return type(argument)

    sizes = {"shortest_edge": 256, "longest_edge": 4096}
    pictures = image_processor("Qwen2VL")(size=sizes, patch_size=8)
    processor = StillsOnly(pictures, tokenizer(image_token="<image>", video_token="<video>"))
    vision = {"depth": 1, "num_heads": 2, "patch_size": 8, "hidden_size": 32}
    is_new = family == "qwen2_5_vl"
    vision |= {"out_hidden_size": 32, "intermediate_size": 48} if is_new else {"embed_dim": 32}
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3]}
    text = {"rope_scaling": rope, "rope_theta": 100.0} if IS_OLD else {"rope_parameters": rope}
    given = {"text_config": TEXT | text, "vision_config": vision}
    config = hf.Qwen2_5_VLConfig if is_new else hf.Qwen2VLConfig
    return processor, "<open><image><close>", config, given | {"vision_start_token_id": 260}


@functools.cache
def model(family):
    processor, mark, config, given = parts(family)
    processor.chat_template = TEMPLATE.replace("PICTURE", mark)
    config = config(**given)
    config.image_token_id = processor.tokenizer.convert_tokens_to_ids("<image>")
    torch.manual_seed(0)
    made = hf.AutoModelForImageTextToText.from_config(config).eval()
    with torch.no_grad():
        for name, weight in made.named_parameters():
            if "model.vis" in name or "connector" in name or "projector" in name:
                weight.add_(0.1 * torch.randn_like(weight))
        made.lm_head.weight[config.image_token_id] = 0  # Or it might be generated.
    made.processor = processor
    return made


def noise(seed, size=(90, 60)):
    pixels = numpy.random.default_rng(seed).integers(0, 256, (4, 4, 3), dtype="uint8")
    return Image.fromarray(pixels).resize(size)


def chat(*pictures, text="What is it?"):
    shown = [{"type": "image", "image": picture} for picture in pictures]
    return [{"role": "user", "content": [*shown, {"type": "text", "text": text}]}]


def processed(model, messages, **options):
    options = options or {"add_generation_prompt": True}
    return model.processor.apply_chat_template(
        messages, tokenize=True, return_dict=True, return_tensors="pt", **options
    )
