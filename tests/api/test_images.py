"""Images as sources, held against each family's own processor and forward pass."""

import base64
import io
import json

import numpy
import pandas
import pytest
import seeing
import tiny
import torch
import transformers
from seeing import Image, chat, noise, processed

import alti_lens as al
from alti_lens import cli
from alti_lens.text.boxes import regions

each_family = pytest.mark.parametrize("family", seeing.FAMILIES)


def close(actual, expected, atol=1e-4):
    torch.testing.assert_close(actual, expected, atol=atol, rtol=1e-4)


@torch.no_grad()
def logits(model, encoding):
    return model(**encoding).logits[0]


@each_family
def test_each_image_has_an_explanation_that_sums_to_the_models_logit(family):
    model = seeing.model(family)
    chats = [chat(noise(0)), chat(noise(1)), chat(noise(2, (50, 120)), noise(3), text="Same?")]
    whys = al.alti_logit(model, [*chats, chat()], 70)
    for messages, why in zip([*chats, chat()], whys, strict=True):
        encoding = processed(model, messages)
        own = logits(model, encoding)[-1, 70]
        assert why.token_ids == encoding["input_ids"][0].tolist()
        close(why.scores.sum() + why.mlp.sum() + why.bias, own)
        close(al.alti_logit(model, [encoding], 70)[0].scores, why.scores)
    assert (whys[0].scores - whys[1].scores).abs().max() > 1e-3
    assert [*whys[2].merge("messages")._tokens.names] == ["picture 0", "picture 1", "0: user"]


@each_family
def test_the_tower_runs_once_and_the_model_is_left_as_it_was(family, monkeypatch):
    model, calls = seeing.model(family), []
    own = model.model.get_image_features
    monkeypatch.setattr(
        model.model, "get_image_features", lambda *a, **k: calls.append(1) or own(*a, **k)
    )
    shift = getattr(model.model, "rope_deltas", None)
    al.alti_plus(model, [*chat(noise(0)), {"role": "assistant", "content": "A dot."}])
    al.cite(model, chat(noise(0)), sources="regions", answer="A dot.")
    assert len(calls) == 2
    assert getattr(model.model, "rope_deltas", None) is shift


@each_family
def test_an_answer_is_the_models_own_with_its_probabilities(family):
    model, messages = seeing.model(family), chat(noise(0))
    encoding = processed(model, messages)
    own = model.generate(
        **encoding,
        max_new_tokens=4,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
    )
    out = al.alti_plus(model, messages, max_new_tokens=4)
    assert out.target_ids == own.sequences[0, encoding["input_ids"].shape[1] :].tolist()
    close(out.logprob, torch.cat(own.logits).log_softmax(-1).amax(-1))
    close(out.source.sum(1) + out.prefix.sum(1), torch.ones(len(out.logprob)))


@each_family
def test_gradients_and_shares_reach_the_image(family):
    model, messages = seeing.model(family), chat(noise(0))
    why = al.attribute(model, messages, 70, method="frozen-linear")
    close(why.scores.sum() + why.bias, logits(model, processed(model, messages))[-1, 70], 1e-3)
    for result in (why, al.attribute(model, messages, 70), al.alti(model, messages)):
        assert result.scores[list(result.boxes)].abs().sum() > 0


@each_family
def test_a_box_holds_the_pixels_that_its_token_was_made_from(family):
    """The images' colours are their coordinates, so the processor's output shows the places."""
    model, sizes = seeing.model(family), [(300, 200), (120, 250)]
    ramps = []
    for width, height in sizes:
        x, y = numpy.meshgrid(numpy.linspace(0, 255, width), numpy.linspace(0, 255, height))
        ramps.append(Image.fromarray(numpy.stack([x, y, 0 * x + 255], -1).astype("uint8")))
    pixels, settings = (
        processed(model, chat(*ramps))["pixel_values"],
        model.processor.image_processor,
    )
    if pixels.ndim == 2:
        colours = pixels.view(-1, 4, 3, pixels.shape[1] // 3).mean((1, 3))
    else:
        side = 2 if family == "idefics3" else 4
        pooled = torch.nn.functional.adaptive_avg_pool2d(pixels.flatten(0, -4), side)
        colours = pooled.permute(0, 2, 3, 1).flatten(0, 2)
    colours = colours * torch.tensor(settings.image_std) + torch.tensor(settings.image_mean)
    checked = 0
    for box, (x, y, blue) in zip(al.alti(model, chat(*ramps)).boxes.values(), colours, strict=True):
        if blue > 0.98:  # It holds no padding.
            width, height = sizes[box.image]
            centre = [(box.left + box.right) / 2 / width, (box.top + box.bottom) / 2 / height]
            assert centre == pytest.approx([float(x), float(y)], abs=0.02)
            checked += 1
    assert checked >= 8


@pytest.mark.parametrize("family", ["idefics3", "gemma3", "qwen2_vl"])
def test_a_processors_output_gives_the_image_back(family):
    model, original = seeing.model(family), noise(0)
    (image,) = al.alti(model, processed(model, chat(original)))._tokens.images
    preview = Image.open(io.BytesIO(base64.b64decode(image.preview))).resize(original.size)
    assert numpy.abs(numpy.asarray(preview, float) - numpy.asarray(original)).mean() < 8


@each_family
def test_hiding_an_image_is_the_models_own_mask(family):
    model, messages = seeing.model(family), chat(noise(0))
    cited = al.cite(model, messages, [70], trials="all")
    assert cited.sources[0] == "picture 0"
    encoding, kept = processed(model, messages), {}
    hidden = encoding["input_ids"] == model.config.image_token_id
    if "image_grid_thw" in encoding:
        names = ("input_ids", "mm_token_type_ids", "image_grid_thw")
        given = {name: encoding[name] for name in names if name in encoding}
        kept["position_ids"] = model.model.get_rope_index(**given)[0]
    without = logits(model, {**encoding, **kept, "attention_mask": (~hidden).long()})
    lost = logits(model, encoding)[-1].log_softmax(-1) - without[-1].log_softmax(-1)
    close(cited.scores[0, 0], lost[70], 1e-3)


@pytest.fixture(scope="module")
def why():
    return al.alti_logit(seeing.model("idefics3"), chat(noise(0)), 70)


@pytest.fixture(scope="module")
def halves(why):
    return why.merge({"left": al.Box(0, 0, 45, 60), "right": al.Box(45, 0, 90, 60)})


@pytest.fixture(scope="module")
def cited():
    return al.cite(seeing.model("idefics3"), chat(noise(0)), "A dot.", "regions")


def test_a_heatmap_has_the_size_of_its_image(why):
    assert why.heatmap().shape == (60, 90)


def test_a_heatmap_keeps_the_sum_however_tokens_are_merged(why, halves):
    for result in (why, why.merge("regions"), why.merge(), halves):
        close(result.heatmap().sum(), why.scores[list(why.boxes)].sum())


def test_a_box_scores_the_sum_of_its_pixels(why, halves):
    close(why.heatmap()[:, :45].sum(), halves.scores[halves.str_tokens.index("left")])


def test_each_region_is_a_source_to_cite(why, cited):
    assert cited.sources[:-1] == [*regions(why._tokens.boxes, why._tokens.images)]
    close(cited.heatmap().sum(), cited.scores[0, :-1].sum())


def test_results_with_images_are_saved_and_drawn(why, halves, cited, tmp_path):
    difference = why - al.alti_logit(seeing.model("idefics3"), chat(noise(1)), 70)
    for result in (why, halves, difference, cited):
        result.save(tmp_path / "saved")
        assert al.read(tmp_path / "saved") == result
        assert "data:image/" in result.to_svg()


REFUSALS = {
    "tokens without their": lambda model, messages: al.alti(
        model, processed(model, messages)["input_ids"][0]
    ),
    "not one whose images": lambda _, messages: al.alti(tiny.hugging_face("llama"), messages),
    "Check its path": lambda model, _: al.alti(model, chat("missing.png")),
    "none is fetched": lambda model, _: al.alti(model, chat("https://example.invalid/a.png")),
    "paired by their token ids": lambda model, messages: al.compare(
        model, messages, chat(noise(1)), 70
    ),
    "cannot be deleted": lambda model, messages: al.cite(model, messages, "A.", method="delete"),
    "has cropped": lambda model, messages: al.alti(model, processed(model, messages)).heatmap(),
    "a box or positions": lambda model, messages: al.alti(model, messages).merge(
        {"a": (0, 1, 8, 9)}
    ),
    "It has 1, counted from": lambda model, messages: al.alti(model, messages).heatmap(1),
}


@pytest.mark.parametrize("cause", REFUSALS)
def test_what_cannot_be_explained_is_refused(cause):
    with pytest.raises(al.AltiError, match=cause):
        REFUSALS[cause](seeing.model("llava"), chat(noise(0)))


def test_a_truncated_file_is_refused(tmp_path):
    (tmp_path / "cut.png").write_bytes(b"\x89PNG\r\n\x1a\n")
    with pytest.raises(al.AltiError, match="cannot be read as"):
        al.alti(seeing.model("llava"), chat(tmp_path / "cut.png"))


def test_a_huge_image_is_refused(tmp_path):
    Image.new("1", (9000, 9000)).save(tmp_path / "huge.png")
    with pytest.raises(al.AltiError, match="Scale it down"):
        al.alti(seeing.model("llava"), chat(tmp_path / "huge.png"))


PADDED = {"do_pad": True}


@pytest.mark.parametrize(
    "options",
    [
        PADDED,
        {"images_kwargs": PADDED},
        {"processor_kwargs": PADDED},
        {"processor_kwargs": {"images_kwargs": PADDED}},
        PADDED | {"size": 32, "crop_size": 32},
        PADDED | {"size": [32, 32]},
    ],
)
def test_a_processors_setting_is_read_in_each_spelling(options):
    messages = chat(noise(0))
    expected = al.alti_logit(seeing.model("llava-padded"), messages, 70)
    found = al.alti_logit(seeing.model("llava"), messages, 70, chat_options=options)
    close(found.scores, expected.scores)
    assert found.boxes == expected.boxes


def test_tiles_can_be_switched_off():
    options = {"do_image_splitting": False}
    assert len(al.alti(seeing.model("idefics3"), chat(noise(0)), chat_options=options).boxes) == 4


@pytest.mark.parametrize("size", [(96, 16), (20, 90), (64, 32)])
def test_the_heatmap_of_a_padded_image_keeps_the_sum(size):
    why = al.alti_logit(seeing.model("llava-padded"), chat(noise(0, size)), 70)
    for result in (why, why.merge("regions")):
        close(result.heatmap().sum(), why.scores[list(why.boxes)].sum())


@pytest.mark.parametrize("family", ["idefics3", "llava"])
def test_the_preview_of_a_transparent_image_is_what_the_model_sees(family):
    model, messages = seeing.model(family), chat(Image.new("RGBA", (32, 32)))
    settings = model.processor.image_processor
    red = processed(model, messages)["pixel_values"].flatten()[0]
    red = 255 * float(red * settings.image_std[0] + settings.image_mean[0])
    (image,) = al.alti(model, messages)._tokens.images
    preview = Image.open(io.BytesIO(base64.b64decode(image.preview)))
    assert preview.getpixel((0, 0))[0] == pytest.approx(red, abs=3)


@pytest.mark.parametrize(
    "fields",
    [
        {"images": ["a.png"]},
        {"image": noise(0)},
        {"image_url": "a.png"},
        {"content": [{"image": "a.png"}, {"text": "What?"}]},
        {"content": [noise(0), "What?"]},
    ],
)
def test_an_image_that_no_processor_would_find_is_refused(fields):
    with pytest.raises(al.AltiError, match='"type": "image"'):
        al.alti(seeing.model("llava"), [{"role": "user", "content": "What?"} | fields])


def test_an_empty_field_for_images_is_no_image():
    model, message = seeing.model("llava"), {"role": "user", "content": "What?"}
    assert al.alti(model, [message | {"images": [], "image": None}]) == al.alti(model, [message])


def test_a_processor_that_does_not_load_names_what_it_lacks(monkeypatch):
    def load(*_, **__):
        raise ImportError("It requires the Torchvision library.")

    model = seeing.model.__wrapped__("llava")
    del model.processor
    model.config.name_or_path = "its-folder"
    monkeypatch.setattr(transformers.AutoProcessor, "from_pretrained", load)
    with pytest.raises(al.AltiError, match="Torchvision"):
        al.alti(model, chat(noise(0)))


def test_an_output_that_was_changed_is_refused():
    model = seeing.model("gemma3")
    encoding = processed(model, chat(noise(0)))
    del encoding["token_type_ids"]
    with pytest.raises(al.AltiError, match="another run"):
        al.alti(model, encoding)


def test_a_photograph_is_turned_as_its_exif_says(tmp_path):
    model, exif = seeing.model("idefics3"), Image.Exif()
    exif[274] = 6
    noise(0).save(path := tmp_path / "phone.jpg", exif=exif)
    why = al.alti_logit(model, chat(path), 70)
    assert why.heatmap().shape == (90, 60)
    close(why.logit, logits(model, processed(model, chat(str(path))))[-1, 70])


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """A folder with a model, an image, and a table whose second image is missing."""
    folder, model = tmp_path_factory.mktemp("files"), seeing.model("idefics3")
    for part in (model, model.processor):
        part.save_pretrained(folder / "model")
    noise(0).save(folder / "a.png")
    (folder / "rows.csv").write_text("text,image,answer\nWhat is it?,a.png,g\nAnd?,b.png,g\n")
    return folder


@pytest.fixture(scope="module")
def run_rows(files):
    al.run(seeing.model("idefics3"), files / "rows.csv", files / "out", progress=False)
    return pandas.read_parquet(files / "out")


@pytest.fixture
def arguments(files):
    paths = ["--image", str(files / "a.png"), "--model", str(files / "model")]
    return ["What is it?", "--answer", "g", *paths]


def test_a_run_has_the_scores_and_boxes_of_a_single_call(run_rows):
    why = al.alti_logit(seeing.model("idefics3"), chat(noise(0)), "g")
    close(torch.tensor(run_rows.scores[0]), why.scores)
    assert [k for k, box in enumerate(run_rows.boxes[0]) if box is not None] == list(why.boxes)


def test_a_missing_image_fails_only_its_row(run_rows):
    assert pandas.isna(run_rows.error[0])
    assert "'b.png'. Check its path" in run_rows.error[1]


def test_a_run_cites_regions(files, tmp_path):
    out = tmp_path / "cited"
    al.run(seeing.model("idefics3"), files / "rows.csv", out, method="cite", progress=False)
    assert pandas.read_parquet(out).sources[0][0] == "picture 0, row 0, column 0"


def test_the_command_has_the_scores_of_a_single_call(arguments, capsys):
    why = al.alti_logit(seeing.model("idefics3"), chat(noise(0)), "g")
    cli.main(["explain", *arguments, "--json"])
    close(torch.tensor(json.loads(capsys.readouterr().out)["scores"]), why.scores)


def test_the_command_draws_the_image(arguments, capsys):
    cli.main(["explain", *arguments])
    assert "Image 0" in capsys.readouterr().out


def test_the_command_cites_an_image(arguments, capsys):
    assert cli.main(["cite", *arguments]) == 0
    assert "support" in capsys.readouterr().out


@pytest.mark.pretrained
@pytest.mark.skipif(tiny.TL < (4, 0), reason="needs a bridge that hosts SmolVLM")
def test_a_bridge_of_real_weights_explains_the_logit_that_transformers_gives():
    from transformer_lens.model_bridge import TransformerBridge

    name, one_view = "HuggingFaceTB/SmolVLM-256M-Instruct", {"do_image_splitting": False}
    messages = chat(noise(0))
    bridge = TransformerBridge.boot_transformers(name, device="cpu")
    why = al.alti_logit(bridge, messages, chat_options=one_view)

    encoding = transformers.AutoProcessor.from_pretrained(name).apply_chat_template(
        messages,
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
        processor_kwargs=one_view,
    )
    model = transformers.AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)
    assert why.token_ids == encoding["input_ids"][0].tolist()
    close(why.scores.sum() + why.mlp.sum() + why.bias, logits(model, encoding)[-1].max(), 1e-3)
