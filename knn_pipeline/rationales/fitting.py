"""The training loop: AdamW with a linear schedule, early stopping, and checkpoints that resume exactly."""

import json
import logging
import math
import time
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from knn_pipeline.analysis.audit.options import require_at_least
from knn_pipeline.analysis.audit.tokens import Tokens
from knn_pipeline.errors import KnnPipelineError, ModelError
from knn_pipeline.progress import progress
from knn_pipeline.rationales.cache import replacing
from knn_pipeline.rationales.prompts import arrow
from knn_pipeline.rationales.seq2seq import RationaleModel

logger = logging.getLogger(__name__)

CHECKPOINT_SECONDS = 120.0
WARM_UP = 0.05


@dataclass(frozen=True, kw_only=True)
class TrainingOptions:
    """How each model is fine-tuned.

    Attributes:
        epochs: The most passes over the rows. The weights of the pass with the lowest validation loss are kept.
        patience: Training stops after this many passes without a lower validation loss.
        max_train_rows: A longer table is sampled down to this many rows.
        max_validation_rows: Likewise. Without a validation table, a tenth of the rows is held out, up to this many.
        max_length: Inputs are cut to this many tokens.
        max_target_length: Outputs are cut to this many tokens.
    """

    epochs: int = 5
    patience: int = 2
    batch_size: int = 32
    learning_rate: float = 4e-4
    max_train_rows: int | None = None
    max_validation_rows: int = 500
    max_length: int = 512
    max_target_length: int = 128
    seed: int = 0

    def __post_init__(self) -> None:
        require_at_least(1, epochs=self.epochs, patience=self.patience, batch_size=self.batch_size)
        require_at_least(1, max_train_rows=self.max_train_rows, max_validation_rows=self.max_validation_rows)
        require_at_least(2, max_length=self.max_length, max_target_length=self.max_target_length)
        require_at_least(0, seed=self.seed)
        if not 0 < self.learning_rate < math.inf:
            raise KnnPipelineError(f"learning_rate (--learning-rate) must be above 0, but got {self.learning_rate}.")


@dataclass(frozen=True)
class Pairs:
    """Sources with their targets: the first `train_rows` to learn from, and the rest to stop on."""

    sources: Tokens
    targets: Tokens
    train_rows: int


@dataclass
class _State:
    step: int = 0
    losses: list[float] = field(default_factory=list)
    best: list[torch.Tensor] = field(default_factory=list)


def fit(model: RationaleModel, pairs: Pairs, options: TrainingOptions, checkpoint: Path) -> list[float]:
    """Train in place, going on from `checkpoint` if it exists. Returns the validation loss after each epoch.

    The caller deletes the checkpoint once it has stored the result.
    """
    weights = list(model.network.parameters())
    fused = model.device.type in ("cuda", "cpu")
    optimizer = torch.optim.AdamW(weights, lr=options.learning_rate, weight_decay=0.0, fused=fused)
    state = _restore(checkpoint, weights, optimizer) if checkpoint.is_file() else _State()
    per_epoch = math.ceil(pairs.train_rows / options.batch_size)
    total, saved_at = per_epoch * options.epochs, time.monotonic()
    forked = torch.random.fork_rng(devices=[model.device] if model.device.type == "cuda" else [])
    with forked, progress(f"Training {arrow(model.role)}", total - state.step, unit="steps") as advance:
        while len(state.losses) < options.epochs and not _stalled(state.losses, options.patience):
            epoch = len(state.losses)
            model.network.train()
            for rows in _epoch_batches(pairs, options, epoch)[state.step - epoch * per_epoch :]:
                _step(model, pairs, rows, optimizer, options, state.step, total)
                state.step += 1
                advance(1)
                if time.monotonic() - saved_at >= CHECKPOINT_SECONDS:
                    _save(checkpoint, weights, optimizer, state)
                    saved_at = time.monotonic()
            loss = _validation_loss(model, pairs, options.batch_size)
            logger.info("%s, epoch %d, step %d: validation loss %.4f", arrow(model.role), epoch + 1, state.step, loss)
            if loss < min(state.losses, default=math.inf):
                state.best = [weight.detach().clone() for weight in weights]
            state.losses.append(loss)
    _assign(weights, state.best)
    model.network.zero_grad()
    model.network.eval()
    return state.losses


def _stalled(losses: list[float], patience: int) -> bool:
    return bool(losses) and len(losses) - 1 - int(np.argmin(losses)) >= patience


def _epoch_batches(pairs: Pairs, options: TrainingOptions, epoch: int) -> list[NDArray[np.int64]]:
    """Shuffled batches of rows of similar length, which need little padding."""
    generator = np.random.default_rng([options.seed, epoch])
    order, size = generator.permutation(pairs.train_rows), options.batch_size
    # Targets count only coarsely: a bare label's exact length would sort the batches by label.
    lengths = (pairs.sources.lengths[order], pairs.targets.lengths[order] // 12)
    order = order[np.lexsort((*lengths, np.arange(len(order)) // (32 * size)))]
    return [order[start : start + size] for start in generator.permutation(np.arange(0, len(order), size))]


def _loss(model: RationaleModel, pairs: Pairs, rows: NDArray[np.int64]) -> torch.Tensor:
    target = pairs.targets.take(rows, model.device)
    labels = target["input_ids"].masked_fill(target["attention_mask"] == 0, -100)
    with model.arithmetic():
        loss: torch.Tensor = model.network(
            **pairs.sources.take(rows, model.device), labels=labels, use_cache=False
        ).loss
    return loss


def _step(
    model: RationaleModel,
    pairs: Pairs,
    rows: NDArray[np.int64],
    optimizer: torch.optim.Optimizer,
    options: TrainingOptions,
    step: int,
    total: int,
) -> None:
    # Seeded by the step, so that dropout after a resume is what it would have been.
    seed = int(np.random.SeedSequence([options.seed, step]).generate_state(1)[0])
    (torch.default_generator.manual_seed if model.device.type == "cpu" else torch.manual_seed)(seed)
    group = optimizer.param_groups[0]
    group["lr"] = options.learning_rate * min((step + 1) / math.ceil(WARM_UP * total), 1 - step / total)
    optimizer.zero_grad()
    torch.autograd.backward(_loss(model, pairs, rows))
    torch.nn.utils.clip_grad_norm_(group["params"], 1.0)
    optimizer.step()


@torch.no_grad()
def _validation_loss(model: RationaleModel, pairs: Pairs, batch_size: int) -> float:
    """Cross-entropy per target token."""
    model.network.eval()
    held_out, lengths = np.arange(pairs.train_rows, len(pairs.sources)), pairs.targets.lengths
    batches = np.array_split(held_out, math.ceil(len(held_out) / batch_size))
    sums = [_loss(model, pairs, rows).float() * int(lengths[rows].sum()) for rows in batches]
    loss = float(torch.stack(sums).sum()) / int(lengths[held_out].sum())
    if not math.isfinite(loss):
        raise ModelError(f"Training diverged: the validation loss is {loss}. Lower learning_rate (--learning-rate).")
    return loss


@torch.no_grad()
def _assign(weights: list[torch.Tensor], values: list[torch.Tensor]) -> None:
    for weight, value in zip(weights, values, strict=True):
        weight.copy_(value)


def _save(path: Path, weights: list[torch.Tensor], optimizer: torch.optim.Optimizer, state: _State) -> None:
    tensors = {f"weight.{index}": weight.detach() for index, weight in enumerate(weights)}
    tensors |= {f"best.{index}": weight for index, weight in enumerate(state.best)}
    for index, moments in optimizer.state_dict()["state"].items():
        tensors |= {f"adam.{index}.{name}": moment for name, moment in moments.items()}
    with replacing(path) as partial:
        save_file(tensors, partial, metadata={"step": str(state.step), "losses": json.dumps(state.losses)})


def _restore(path: Path, weights: list[torch.Tensor], optimizer: torch.optim.Optimizer) -> _State:
    tensors = load_file(path)
    with safe_open(path, "pt") as file:
        metadata = file.metadata()
    _assign(weights, [tensors[f"weight.{index}"] for index in range(len(weights))])
    moments: dict[int, dict[str, torch.Tensor]] = {}
    for key, tensor in tensors.items():
        if key.startswith("adam."):
            _, index, name = key.split(".")
            moments.setdefault(int(index), {})[name] = tensor
    optimizer.load_state_dict({**optimizer.state_dict(), "state": moments})
    losses = json.loads(metadata["losses"])
    logger.info("Resuming from step %s", metadata["step"])
    return _State(int(metadata["step"]), losses, [tensors[f"best.{i}"] for i in range(len(weights)) if losses])
