"""Fine-tune an encoder under a linear head, with early stopping and checkpoints that resume."""

import json
import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TypedDict

import safetensors
import safetensors.torch
import torch
from filelock import FileLock, Timeout
from torch import Tensor, nn

from ... import files
from ...errors import AltiError
from .. import samples, statistics
from .encoders import Encoder, digest, make_folder

# A change to the recipe or to the files must raise this: it is part of every checkpoint's name.
_RECIPE = 1
_BATCH = 16
_CHECK_EVERY = 50  # the usual number of steps between two checks on the dev split
_PATIENCE = 4  # checks without improvement before training stops
_WARM_UP = 0.1  # of all steps

# (text, label), (first sentence, second sentence, label) or (words, tags).
LabelledText = tuple[str, int] | tuple[str, str, int] | tuple[list[str], list[int]]


class _TrainingState(TypedDict):
    """How far the training has come. Each checkpoint stores this as JSON."""

    step: int
    best: float  # the best dev score so far
    waited: int  # checks since that score


@dataclass(frozen=True)
class Examples:
    """A task's train and dev examples, and its number of classes."""

    train: Sequence[LabelledText]
    dev: Sequence[LabelledText]
    classes: int = 2


@dataclass(frozen=True)
class TrainingRecipe:
    epochs: int
    learning_rate: float
    seed: int = 0


@contextmanager
def tuned(
    encoder: Encoder, task: Examples, recipe: TrainingRecipe
) -> Iterator[tuple[nn.Linear, float]]:
    """Fine-tune the encoder, and yield its new head and its best dev score.

    Within the `with` block the encoder has its best weights, and afterwards its original ones.
    A finished run is loaded from its checkpoint, and an interrupted one resumes.
    """
    name = digest(_RECIPE, encoder.identity, asdict(recipe), task.train, task.dev)
    folder, model = encoder.work / "checkpoints" / name, encoder.model
    make_folder(folder)
    original_weights = _copied(model.state_dict())
    original_identity = encoder.identity
    try:
        with torch.random.fork_rng(), FileLock(folder / "lock", timeout=0):
            torch.manual_seed(recipe.seed)
            head = nn.Linear(model.config.hidden_size, task.classes).to(model.device)
            network = nn.ModuleDict({"encoder": model, "head": head})
            if (folder / "state.safetensors").exists() or not (folder / "done").exists():
                _train(encoder, network, task, recipe, folder)
            weights, state = _read(folder / "best.safetensors")
            network.load_state_dict(weights)
        encoder.identity = name
        model.eval()
        yield head, state["best"]
    except Timeout:
        raise AltiError(f"Another run is training in {folder}. Wait for it.") from None
    finally:
        model.eval().load_state_dict(original_weights)
        model.zero_grad()
        encoder.identity = original_identity


@torch.inference_mode(False)
@torch.enable_grad()
def _train(
    encoder: Encoder, network: nn.ModuleDict, task: Examples, recipe: TrainingRecipe, folder: Path
) -> None:
    """Train until the epochs end or the dev score stops rising, with checkpoints in `folder`."""
    optimiser = torch.optim.AdamW(network.parameters(), recipe.learning_rate, fused=True)
    resume_file = folder / "state.safetensors"
    state: _TrainingState = {"step": 0, "best": -2.0, "waited": 0}
    if resume_file.exists():
        state = _resume(resume_file, network, optimiser)

    batches = []
    for epoch in range(recipe.epochs):
        order = random.Random(f"{recipe.seed} {epoch}").sample(list(task.train), len(task.train))
        batches += samples.chunks(order, _BATCH)
    # A check costs a pass over the dev split, so a long epoch gets only ten.
    steps_per_epoch = len(batches) // recipe.epochs
    check_every = min(steps_per_epoch, max(_CHECK_EVERY, steps_per_epoch // 10))
    with samples.progress_bar(len(batches) * _BATCH, "fine-tuning", encoder.progress) as bar:
        bar.update(state["step"] * _BATCH)
        for step in range(state["step"], len(batches)):
            if state["waited"] >= _PATIENCE or state["best"] >= 1 - 1e-9:
                break
            # Seed each step, so that a resumed run repeats an uninterrupted one.
            torch.manual_seed(recipe.seed * 2**32 + step)
            warm_up = min((step + 1) / (_WARM_UP * len(batches)), 1)
            decay = 1 - step / len(batches)
            optimiser.param_groups[0]["lr"] = recipe.learning_rate * (warm_up * decay)
            loss = nn.functional.cross_entropy(*_predict(encoder, network.train(), batches[step]))
            if not loss.isfinite():
                raise AltiError("The training loss is not finite. Lower --learning-rate.")
            optimiser.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(network.parameters(), 1.0)
            optimiser.step()
            state["step"] += 1
            bar.update(_BATCH)
            if state["step"] % check_every == 0 or state["step"] == len(batches):
                score = _dev_score(encoder, network.eval(), task)
                if score > state["best"]:
                    state["best"], state["waited"] = score, 0
                    _write(folder / "best.safetensors", network.state_dict(), state)
                elif state["best"] > 0:  # Until something is learned, the score stays at zero.
                    state["waited"] += 1
                _write(resume_file, network.state_dict() | _adam_tensors(optimiser), state)
                bar.set_postfix(dev=score)
    files.write(folder / "done", "")
    resume_file.unlink(missing_ok=True)


def _adam_tensors(optimiser: torch.optim.AdamW) -> dict[str, Tensor]:
    """Return the optimiser's state as a flat dictionary, with keys such as "adam.3.exp_avg"."""
    return {
        f"adam.{index}.{name}": tensor
        for index, moments in optimiser.state_dict()["state"].items()
        for name, tensor in moments.items()
    }


def _resume(path: Path, network: nn.ModuleDict, optimiser: torch.optim.AdamW) -> _TrainingState:
    """Load a checkpoint into the network and the optimiser, and return how far it had come."""
    tensors, state = _read(path)
    moments: dict[int, dict[str, Tensor]] = {}
    for key in list(tensors):
        if key.startswith("adam."):
            _, index, name = key.split(".")
            moments.setdefault(int(index), {})[name] = tensors.pop(key)
    network.load_state_dict(tensors)
    optimiser.load_state_dict(optimiser.state_dict() | {"state": moments})
    return state


def _predict(
    encoder: Encoder, network: nn.ModuleDict, batch: Sequence[LabelledText]
) -> tuple[Tensor, Tensor]:
    """Return the head's logits and the true labels: one for each example, or for each word."""
    *texts, labels = zip(*batch, strict=True)
    if isinstance(labels[0], int):
        states, _ = encoder.states(*texts, truncation=len(texts) > 1)
        return network["head"](states[:, 0]), torch.tensor(labels, device=states.device)

    # A word's tag is predicted at the word's first token.
    states, encoded = encoder.states(*texts, is_split_into_words=True, truncation=True)
    rows, positions, tags = [], [], []
    for row in range(len(batch)):
        word_ids = encoded.word_ids(row)
        for word in sorted(set(word_ids) - {None}):
            rows.append(row)
            positions.append(word_ids.index(word))
            tags.append(labels[row][word])
    return network["head"](states[rows, positions]), torch.tensor(tags, device=states.device)


@torch.no_grad()
def _dev_score(encoder: Encoder, network: nn.ModuleDict, task: Examples) -> float:
    """Return the Matthews correlation for two classes, and otherwise the accuracy."""
    batches = [_predict(encoder, network, batch) for batch in samples.chunks(task.dev, 64)]
    logits, labels = (torch.cat(side).cpu().numpy() for side in zip(*batches, strict=True))
    if task.classes == 2:
        return statistics.correlation(logits.argmax(1), labels)
    return float((logits.argmax(1) == labels).mean())


def _copied(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return contiguous copies of the tensors on the CPU."""
    return {
        name: tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        for name, tensor in tensors.items()
    }


def _write(path: Path, tensors: dict[str, Tensor], state: _TrainingState) -> None:
    with files.atomic(path) as draft:
        try:
            safetensors.torch.save_file(_copied(tensors), draft, {"about": json.dumps(state)})
        except safetensors.SafetensorError as error:
            raise OSError(str(error)) from error


def _read(path: Path) -> tuple[dict[str, Tensor], _TrainingState]:
    try:
        with safetensors.safe_open(path, "pt") as file:
            tensors = {k: file.get_tensor(k).clone() for k in list(file.keys())}
            return tensors, json.loads(file.metadata()["about"])
    except (OSError, KeyError, TypeError, ValueError, safetensors.SafetensorError) as error:
        raise AltiError(
            f"The checkpoint {path} is damaged ({error}). Delete its folder."
        ) from error
