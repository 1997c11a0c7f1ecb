"""What every way of loading a model needs: a device, safe weights, and errors that help."""

from __future__ import annotations

import contextlib
import io
import os
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch

from ...errors import AltiError, is_out_of_memory, option

if TYPE_CHECKING:
    from transformers import PreTrainedModel


def choose_device(device: str | torch.device | None) -> torch.device:
    """Return the device to load on, after checking that it works. The default prefers CUDA."""
    if device is None:
        device = _default_device()
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise AltiError(
            f"The device {device!r} cannot be used ({first_line(error)}). Try 'cpu'."
        ) from error


def _default_device() -> str:
    if torch.cuda.is_available():
        return "cuda"
    # As in TransformerLens, MPS has to be asked for: its numbers can be silently wrong.
    if os.environ.get("TRANSFORMERLENS_ALLOW_MPS") == "1" and torch.backends.mps.is_available():
        return "mps"
    return "cpu"


def pretrained(cls: Any, name: str, **options: object) -> PreTrainedModel:
    """Return `cls.from_pretrained(name)` in eval mode. Refuse a checkpoint that lacks weights."""
    # Safetensors only: the other format is a pickle.
    model, report = cls.from_pretrained(
        name, use_safetensors=True, output_loading_info=True, **options
    )
    uses_pooler = "Classif" in type(model).__name__
    missing = sorted(key for key in report["missing_keys"] if "pooler" not in key or uses_pooler)
    if missing:
        raise AltiError(
            f"{name} has no weights for {', '.join(missing[:3])}, which would be random. Use a "
            f"checkpoint that was saved from a {type(model).__name__}."
        )
    return model.eval()


@contextlib.contextmanager
def bars(wanted: bool) -> Iterator[None]:
    """Hide transformers' progress bars, unless they are wanted and someone is watching.

    Outside a terminal or a notebook, they would fill a log.
    """
    from transformers.utils import logging

    watched = sys.stderr.isatty() or "ipykernel" in sys.modules
    hides = logging.is_progress_bar_enabled() and not (wanted and watched)
    if hides:
        logging.disable_progress_bar()
    try:
        yield
    finally:
        if hides:
            logging.enable_progress_bar()


@contextlib.contextmanager
def loading(name: str, progress: bool = True) -> Iterator[None]:
    """Wrap a model's loading: keep its messages off standard output, and explain its errors."""
    from transformers.utils import logging

    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        with bars(progress), contextlib.redirect_stdout(io.StringIO()):
            yield
    except AltiError:
        raise
    except ImportError as error:
        raise AltiError(
            f"Loading {name!r} needs a package that is missing or of the wrong version "
            f"({first_line(error)}). Install or upgrade that one; `pip check` lists conflicts."
        ) from error
    except Exception as error:  # The Hub's client raises its HTTP library's errors too.
        raise AltiError(
            f"Could not load the model {name!r} ({first_line(error)}). {_remedy(name, error)}"
        ) from error
    finally:
        logging.set_verbosity(verbosity)


def _remedy(name: str, error: Exception) -> str:
    if is_out_of_memory(error):
        half = option("dtype", "bfloat16")
        return f"It does not fit in memory: use {half}, another device or a smaller model."
    if os.path.isdir(name):
        return "Check that the folder has its config.json and whole safetensors weights."
    if isinstance(error, RuntimeError | TypeError | KeyError | AttributeError):
        return "Its files do not fit the installed transformers. Try a newer one."
    return (
        "Check its name on huggingface.co and your connection, log in if it is gated, or give a "
        "folder with its config.json and safetensors weights."
    )


def first_line(error: Exception) -> str:
    """Return the first line of an error's message, cut to 160 characters."""
    line = (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")
    if len(line) > 160:
        return line[:157] + "..."
    return line


def not_text(cls: type[PreTrainedModel]) -> AltiError:
    """Return the error for a class of models whose input is not text."""
    return AltiError(
        f"{cls.__name__} reads {cls.main_input_name}, as models of images and sound do, and ALTI "
        "is defined on tokens of text. Choose a text model."
    )
