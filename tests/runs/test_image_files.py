"""A run's images are part of its input."""

import pytest
import transformers

if not hasattr(transformers, "LlavaImageProcessorPil"):
    pytest.skip("needs the processors that work without torchvision", allow_module_level=True)

import seeing

import alti_lens as al


@pytest.mark.parametrize("column", ["file_name", "where"])
def test_images_in_a_column_of_another_name_are_not_dropped(tmp_path, column):
    with pytest.raises(al.AltiError, match=f"--image-column {column}"):
        al.run(seeing.model("idefics3"), [{"text": "What?", column: "a.png"}], tmp_path)


@pytest.mark.parametrize("in_chats", [False, True])
def test_a_run_is_not_resumed_after_an_image_has_changed(tmp_path, in_chats):
    model, paths = seeing.model("idefics3"), [str(tmp_path / f"{k}.png") for k in range(4)]
    for k, path in enumerate(paths):
        seeing.noise(k).save(path)
    rows = [seeing.chat(path) if in_chats else {"text": "What?", "image": path} for path in paths]
    for _ in range(2):
        assert al.run(model, rows, tmp_path / "out", method="alti-logit").failed == 0
    seeing.noise(9).save(paths[3])
    with pytest.raises(al.AltiError, match="other images"):
        al.run(model, rows, tmp_path / "out", method="alti-logit")
