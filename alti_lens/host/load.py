"""Load a model in the state in which its attribution is the papers'."""

import contextlib
import io
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from ..errors import AltiError
from ..text.vocabulary import is_usable
from . import wiring
from .adapters import adapt
from .families import family
from .versions import version

_DTYPES = {name: getattr(torch, name) for name in ("float32", "bfloat16", "float16", "float64")}


def load(
    name_or_path: str | os.PathLike[str],
    *,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
) -> Any:
    """Load a Hugging Face model by name or folder, ready to be explained.

    It has its own head, eager attention and unprocessed weights, and is in eval mode.

    Args:
        name_or_path: a name on the Hub, one of TransformerLens's short names, or a folder.
        device: by default CUDA, else MPS, else the CPU.
        dtype: float32 by default. Half precision moves ALTI, by up to 0.44 on Pythia.
        revision: a branch, tag or commit on the Hub.
        trust_remote_code: let the checkpoint's own code run.

    Returns:
        A `TransformerBridge` where TransformerLens has a sound one, a `HookedTransformer` for a
        decoder on TransformerLens 2, and otherwise the Hugging Face model with a `tokenizer`
        attribute.

    Raises:
        AltiError: if it cannot be fetched, has no safetensors weights, or is not wired.

    >>> al.load("gpt2").cfg.n_layers
    12
    """
    name, device = os.fspath(name_or_path), choose_device(device)
    dtype = _DTYPES.get(dtype, dtype) if isinstance(dtype, str) else dtype or torch.float32
    if dtype not in _DTYPES.values():
        raise AltiError(f"dtype={dtype!r} is not one of {', '.join(_DTYPES)}.")
    hub = {"revision": revision, "trust_remote_code": trust_remote_code}

    if "/" not in name and not os.path.exists(name):
        name = _alias(name) or name
    with loading(name):
        model, tokenizer = _hugging_face(name, dtype, hub)
        if _stays_plain(model):
            model.tokenizer = tokenizer
            model = model.to(device)
        else:
            model = _wrap(name, model, tokenizer, device, dtype)
    adapt(model.eval())  # An unwired model is refused now, not at its first use.
    return model


def choose_device(device: str | torch.device | None) -> torch.device:
    if device is None:
        has_mps = torch.backends.mps.is_available()
        device = "cuda" if torch.cuda.is_available() else "mps" if has_mps else "cpu"
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise AltiError(
            f"The device {device!r} cannot be used ({_first_line(error)}). Try 'cpu'."
        ) from error


def _alias(name: str) -> str | None:
    """TransformerLens's short names, such as gpt2-small."""
    if version("transformer-lens") >= (3, 0):
        from transformer_lens.supported_models import MODEL_ALIASES
    else:
        from transformer_lens.loading_from_pretrained import MODEL_ALIASES
    return next((full for full, short in MODEL_ALIASES.items() if name in short), None)


def _hugging_face(name: str, dtype: Any, hub: dict[str, Any]) -> tuple[Any, Any]:
    import transformers

    config = transformers.AutoConfig.from_pretrained(name, **hub)
    declared = (config.architectures or [""])[0]
    if family(config.model_type).heads:
        # The checkpoint's own class: any other would get a random head.
        cls = getattr(transformers, declared, None) or transformers.AutoModel
        cls = transformers.AutoModelForMaskedLM if declared.endswith("PreTraining") else cls
    elif "Classification" in declared or "QuestionAnswering" in declared:
        raise AltiError(
            f"{name} is a {declared}. Task heads are wired for BERT, RoBERTa, XLM-R and "
            "DistilBERT only. Choose one of those, or a language model."
        )
    elif config.is_encoder_decoder:
        cls = transformers.AutoModelForSeq2SeqLM
    else:
        cls = transformers.AutoModelForCausalLM

    precision = {"dtype" if version("transformers") >= (4, 56) else "torch_dtype": dtype}
    model = pretrained(cls, name, attn_implementation="eager", **precision, **hub)
    if not os.path.isdir(name):  # transformers 5 no longer records the commit.
        snapshot = transformers.utils.cached_file(name, "config.json", revision=hub["revision"])
        model.config._commit_hash = Path(snapshot).parent.name
    for weight in model.parameters():
        # Weights mapped from a file can be misaligned, which slows a short pass by a quarter.
        if weight.data_ptr() % 16:
            weight.data = weight.data.clone()
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, **hub)
    except Exception:
        if not os.path.isdir(name):
            raise
        tokenizer = None  # A folder may hold weights alone. Ids still work.
    return model.eval(), tokenizer if is_usable(tokenizer) else None


def pretrained(cls: Any, name: str, **options: Any) -> Any:
    # Safetensors only: the other format is a pickle.
    model, report = cls.from_pretrained(
        name, use_safetensors=True, output_loading_info=True, **options
    )
    uses_pooler = "Classif" in type(model).__name__
    if missing := sorted(
        key for key in report["missing_keys"] if "pooler" not in key or uses_pooler
    ):
        raise AltiError(
            f"{name} has no weights for {', '.join(missing[:3])}, which would be random. Use a "
            f"checkpoint that was saved from a {type(model).__name__}."
        )
    return model.eval()


def _stays_plain(model: Any) -> bool:
    """Whether the installed TransformerLens lacks this model, or gets it wrong."""
    config, known = model.config, family(model.config.model_type)
    bridged = any(
        type(model).__name__.endswith(ending) and version("transformer-lens") >= since
        for ending, since in known.bridged_since.items()
    )
    alike = all(getattr(config, a) == getattr(config, b) for a, b in known.bridge_needs_equal)
    if (row := wiring.PLAIN.get(known.wiring)) and row.kind != "decoder":
        return not (bridged and alike)
    # TransformerLens 2 knows a decoder only by its name on the Hub.
    return version("transformer-lens") < (3, 0) and os.path.isdir(config.name_or_path)


def _wrap(name: str, model: Any, tokenizer: Any, device: torch.device, dtype: Any) -> Any:
    try:
        if version("transformer-lens") >= (3, 9):
            from transformer_lens.model_bridge.sources import build_bridge_from_module

            return build_bridge_from_module(
                model.to(device),
                type(model).__name__,
                hf_config=model.config,
                tokenizer=tokenizer,
                device=device,
                model_name=name,
            )
        from transformer_lens import HookedTransformer

        hooked = HookedTransformer.from_pretrained_no_processing(
            name, hf_model=model, tokenizer=tokenizer, device=str(device), dtype=dtype
        )
        hooked.cfg._commit_hash = getattr(model.config, "_commit_hash", None)
        return hooked
    except (ValueError, NotImplementedError) as error:
        raise AltiError(
            f"TransformerLens {'.'.join(map(str, version('transformer-lens')))} does not support "
            f"{name} ({type(model).__name__}): {_first_line(error)}. A newer transformer-lens may."
        ) from error


@contextlib.contextmanager
def bars(wanted: bool) -> Iterator[None]:
    """Those of transformers, which it would also print into a log."""
    from transformers.utils import logging

    watched = sys.stderr.isatty() or "ipykernel" in sys.modules
    if hides := logging.is_progress_bar_enabled() and not (wanted and watched):
        logging.disable_progress_bar()
    try:
        yield
    finally:
        if hides:
            logging.enable_progress_bar()


@contextlib.contextmanager
def loading(name: str, progress: bool = True) -> Iterator[None]:
    """Loading prints to standard output, which is for results, and reports unused weights."""
    from transformers.utils import logging

    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        with bars(progress), contextlib.redirect_stdout(io.StringIO()):
            yield
    except AltiError:
        raise
    except Exception as error:  # The Hub's client raises its HTTP library's errors too.
        raise AltiError(
            f"Could not load the model {name!r} ({_first_line(error)}). Check its name on "
            "huggingface.co and your connection, log in if it is gated, or give a folder with its "
            "config.json and safetensors weights."
        ) from error
    finally:
        logging.set_verbosity(verbosity)


def _first_line(error: Exception) -> str:
    line = (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")
    return line if len(line) <= 160 else line[:157] + "..."
