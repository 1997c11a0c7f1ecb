"""Fine-tune an encoder under a linear head, with early stopping and checkpoints that resume."""

import json
import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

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
_BATCH, _CHECK_EVERY, _PATIENCE, _WARM_UP = 16, 50, 4, 0.1


@dataclass(frozen=True)
class Examples:
    """An example is (text, label), (first, second, label) or (words, tags)."""

    train: Sequence[tuple[Any, ...]]
    dev: Sequence[tuple[Any, ...]]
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
    """Fine-tune the encoder, and give its head and dev score.

    In the block it has its best weights.
    """
    name = digest(_RECIPE, encoder.identity, asdict(recipe), task.train, task.dev)
    folder, model = encoder.work / "checkpoints" / name, encoder.model
    make_folder(folder)
    before, identity = _copied(model.state_dict()), encoder.identity
    try:
        with torch.random.fork_rng(), FileLock(folder / "lock", timeout=0):
            torch.manual_seed(recipe.seed)
            head = nn.Linear(model.config.hidden_size, task.classes).to(model.device)
            whole = nn.ModuleDict({"encoder": model, "head": head})
            if (folder / "state.safetensors").exists() or not (folder / "done").exists():
                _train(encoder, whole, task, recipe, folder)
            weights, about = _read(folder / "best.safetensors")
            whole.load_state_dict(weights)
        encoder.identity = name
        model.eval()
        yield head, about["best"]
    except Timeout:
        raise AltiError(f"Another run is training in {folder}. Wait for it.") from None
    finally:
        model.eval().load_state_dict(before)
        model.zero_grad()
        encoder.identity = identity


@torch.inference_mode(False)
@torch.enable_grad()
def _train(
    encoder: Encoder, whole: Any, task: Examples, recipe: TrainingRecipe, folder: Path
) -> None:
    optimiser = torch.optim.AdamW(whole.parameters(), recipe.learning_rate, fused=True)
    state, at = folder / "state.safetensors", {"step": 0, "best": -2.0, "waited": 0}
    if state.exists():
        tensors, at = _read(state)
        moments: dict[int, dict[str, Tensor]] = {}
        for key in [key for key in tensors if key.startswith("adam.")]:
            moments.setdefault(int(key.split(".")[1]), {})[key.split(".")[2]] = tensors.pop(key)
        whole.load_state_dict(tensors)
        optimiser.load_state_dict(optimiser.state_dict() | {"state": moments})

    batches = []
    for epoch in range(recipe.epochs):
        order = random.Random(f"{recipe.seed} {epoch}").sample(list(task.train), len(task.train))
        batches += samples.chunks(order, _BATCH)
    # Checks cost a pass over the dev split, so a long epoch gets ten.
    per_epoch = len(batches) // recipe.epochs
    every = min(per_epoch, max(_CHECK_EVERY, per_epoch // 10))
    with samples.bar(len(batches) * _BATCH, "fine-tuning", encoder.progress) as bar:
        bar.update(at["step"] * _BATCH)
        while at["step"] < len(batches) and at["waited"] < _PATIENCE and at["best"] < 1 - 1e-9:
            step = int(at["step"])
            # Seeded by the step, so that a resumed run repeats an unbroken one.
            torch.manual_seed(recipe.seed * 2**32 + step)
            rate = min((step + 1) / (_WARM_UP * len(batches)), 1) * (1 - step / len(batches))
            optimiser.param_groups[0]["lr"] = recipe.learning_rate * rate
            loss = nn.functional.cross_entropy(*_predict(encoder, whole.train(), batches[step]))
            if not loss.isfinite():
                raise AltiError("The training loss is not finite. Lower --learning-rate.")
            optimiser.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(whole.parameters(), 1.0)
            optimiser.step()
            at["step"] += 1
            bar.update(_BATCH)
            if at["step"] % every == 0 or at["step"] == len(batches):
                score = _dev_score(encoder, whole.eval(), task)
                # Before anything is learned, the score stands still at zero.
                at["waited"] = 0 if score > at["best"] or at["best"] <= 0 else at["waited"] + 1
                if score > at["best"]:
                    at["best"] = score
                    _write(folder / "best.safetensors", whole.state_dict(), at)
                saved = optimiser.state_dict()["state"].items()
                adam = {f"adam.{k}.{name}": u for k, moment in saved for name, u in moment.items()}
                _write(state, whole.state_dict() | adam, at)
                bar.set_postfix(dev=score)
    files.write(folder / "done", "")
    state.unlink(missing_ok=True)


def _predict(
    encoder: Encoder, whole: Any, batch: Sequence[tuple[Any, ...]]
) -> tuple[Tensor, Tensor]:
    *texts, labels = zip(*batch, strict=True)
    if isinstance(labels[0], int):
        chosen = encoder.states(*texts, truncation=len(texts) > 1)[0][:, 0]
    else:  # Tags, each on its word's first piece.
        states, encoded = encoder.states(*texts, is_split_into_words=True, truncation=True)
        words = [encoded.word_ids(b) for b in range(len(batch))]
        firsts = [
            (b, ids.index(w), w) for b, ids in enumerate(words) for w in sorted(set(ids) - {None})
        ]
        chosen = states[[b for b, *_ in firsts], [at for _, at, _ in firsts]]
        labels = tuple(labels[b][w] for b, _, w in firsts)
    return whole["head"](chosen), torch.tensor(labels, device=chosen.device)


@torch.no_grad()
def _dev_score(encoder: Encoder, whole: Any, task: Examples) -> float:
    """Give Matthews's correlation for two classes, and otherwise the accuracy."""
    batches = [_predict(encoder, whole, batch) for batch in samples.chunks(task.dev, 64)]
    logits, labels = (torch.cat(side).cpu().numpy() for side in zip(*batches, strict=True))
    if task.classes == 2:
        return statistics.correlation(logits.argmax(1), labels)
    return float((logits.argmax(1) == labels).mean())


def _copied(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {
        k: v.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        for k, v in tensors.items()
    }


def _write(path: Path, tensors: dict[str, Tensor], about: dict[str, Any]) -> None:
    with files.atomic(path) as draft:
        try:
            safetensors.torch.save_file(_copied(tensors), draft, {"about": json.dumps(about)})
        except safetensors.SafetensorError as error:
            raise OSError(str(error)) from error


def _read(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    try:
        with safetensors.safe_open(path, "pt") as file:
            tensors = {k: file.get_tensor(k).clone() for k in list(file.keys())}
            return tensors, json.loads(file.metadata()["about"])
    except (OSError, KeyError, TypeError, ValueError, safetensors.SafetensorError) as error:
        raise AltiError(
            f"The checkpoint {path} is damaged ({error}). Delete its folder."
        ) from error
