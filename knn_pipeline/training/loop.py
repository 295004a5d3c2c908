"""The one training loop: `Trainer` over numbered steps, with timed checkpoints that resume exactly."""

import logging
import math
import os
import shutil
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel, Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.trainer_callback import PrinterCallback
from transformers.utils import WEIGHTS_NAME

from knn_pipeline.errors import KnnPipelineError, ModelError
from knn_pipeline.progress import progress

logger = logging.getLogger(__name__)

CHECKPOINT_SECONDS = 120.0
_COMPLETE = "complete"
_BEST_FILE = "early_stopping.pt"

Loss = Callable[[int], torch.Tensor]


def run(
    model: PreTrainedModel,
    loss: Loss,
    *,
    steps: int,
    schedule: Callable[[int], float],
    work: Path,
    description: str,
    callbacks: Sequence[TrainerCallback] = (),
    **options: Any,
) -> None:
    """Train in place with AdamW, from the last checkpoint in `work`, which the caller deletes afterwards.

    Args:
        loss: The loss of the step with this number, from 0. The caller draws each step's rows from its number, so a
            resumed run sees the same rows.
        schedule: The share of the learning rate at a step.
        options: Further `TrainingArguments`.
    """
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise KnnPipelineError("Training runs in one process. Start it without torchrun or accelerate launch.")
    for weight in model.parameters():  # Loaded weights may be views of their file, which Windows then cannot replace.
        weight.data = weight.data.clone()
    arguments = _Arguments(
        output_dir=str(work),
        num_train_epochs=1,
        per_device_train_batch_size=1,
        train_sampling_strategy="sequential",
        use_cpu=model.device.type == "cpu",
        use_cache=getattr(model.config, "use_cache", False),  # `Trainer` writes this into the model's config.
        save_strategy="no",
        logging_strategy="no",
        logging_nan_inf_filter=False,
        report_to="none",
        disable_tqdm=True,
        remove_unused_columns=False,
        dataloader_pin_memory=False,
        **options,
    )
    arguments.place = model.device
    complete = [marker.parent for marker in work.glob(f"checkpoint-*/{_COMPLETE}")]
    if last := max(complete, key=lambda folder: int(folder.name.removeprefix("checkpoint-")), default=None):
        logger.info("Resuming from %s", last.name)
    with progress(description, steps, unit="steps") as advance:
        trainer = _StepTrainer(model, arguments, loss, steps)
        trainer.callback_handler.callbacks += [*callbacks, _Checkpoints(advance)]
        trainer.lr_scheduler = torch.optim.lr_scheduler.LambdaLR(trainer.create_optimizer(), schedule)
        trainer.train(resume_from_checkpoint=str(last) if last else None)
    model.train(False)
    if not all(weight.isfinite().all() for weight in model.parameters()):
        shutil.rmtree(work)
        raise ModelError("Training diverged: the weights are no longer finite. Lower learning_rate= (--learning-rate).")


def work_folder(stem: Path, key: str) -> Path:
    """Where the run with this key keeps its checkpoints. Says so if it cannot use those of another run."""
    work = stem.with_name(f"{stem.name}-{key}")
    for other in stem.parent.glob(".*"):
        if other != work and other.name.rpartition("-")[0] == stem.name:
            logger.warning(
                "%s holds an unfinished run with other data, other options or another version of knn_pipeline. This "
                "run does not resume from it. Delete it if you no longer need it.",
                other,
            )
    return work


def _checkpoint_folder(args: TrainingArguments, state: TrainerState) -> Path:
    return Path(str(args.output_dir), f"checkpoint-{state.global_step}")


class _Arguments(TrainingArguments):
    """One device, where `Trainer` would take every GPU and multiply the batch size."""

    place = torch.device("cpu")

    @property
    def device(self) -> torch.device:
        _ = super().device  # This sets up accelerate.
        return self.place

    @property
    def n_gpu(self) -> int:
        return int(self.place.type != "cpu")


class _StepTrainer(Trainer):
    def __init__(self, model: PreTrainedModel, args: TrainingArguments, loss: Loss, steps: int) -> None:
        numbers: Any = range(steps)
        super().__init__(model, args, lambda batch: {"step": batch[0]}, numbers)
        self.remove_callback(PrinterCallback)
        self.accelerator.device_placement = False
        self._loss = loss

    def compute_loss(self, model: torch.nn.Module, inputs: dict[str, Any], *_: object, **__: object) -> torch.Tensor:
        return self._loss(inputs["step"])

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """`save_pretrained` would restore old names, like BERT's `LayerNorm.gamma`, which resuming then skips."""
        assert output_dir is not None and self.model is not None
        Path(output_dir).mkdir(parents=True, exist_ok=True)
        torch.save(self.model.state_dict(), Path(output_dir, WEIGHTS_NAME))


class _Checkpoints(TrainerCallback):
    """Moves the bar, and asks for a checkpoint every few minutes, however long a step takes."""

    def __init__(self, advance: Callable[[int], object]) -> None:
        self._advance, self._step, self._saved_at = advance, 0, time.monotonic()

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._advance(state.global_step - self._step)
        self._step = state.global_step
        is_due = time.monotonic() - self._saved_at >= CHECKPOINT_SECONDS
        control.should_save = is_due and not control.should_training_stop

    def on_save(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        """The earlier checkpoint goes only once this one is marked as whole."""
        folder = _checkpoint_folder(args, state)
        (folder / _COMPLETE).touch()
        for earlier in set(folder.parent.glob("checkpoint-*")) - {folder}:
            shutil.rmtree(earlier)
        self._saved_at = time.monotonic()


class EarlyStopping(TrainerCallback):
    """Stops after `patience` epochs without a lower validation loss, and leaves the model with its best weights.

    The callback of transformers needs a whole checkpoint after each epoch. This one keeps the best weights in memory.

    Attributes:
        losses: The validation loss after each epoch.
    """

    def __init__(
        self, model: torch.nn.Module, validation_loss: Callable[[], float], *, epoch_steps: int, patience: int
    ) -> None:
        self._model, self._validation_loss = model, validation_loss
        self._epoch_steps, self._patience = epoch_steps, patience
        self._best: list[torch.Tensor] = []
        self.losses: list[float] = []

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if state.global_step:
            self.losses, self._best = torch.load(_checkpoint_folder(args, state) / _BEST_FILE, "cpu", weights_only=True)

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if state.global_step % self._epoch_steps:
            return
        self._model.eval()
        with torch.no_grad():
            loss = self._validation_loss()
        if not math.isfinite(loss):
            raise ModelError(
                f"Training diverged: the validation loss is {loss}. Lower learning_rate= (--learning-rate)."
            )
        if loss < min(self.losses, default=math.inf):
            self._best = [weight.detach().clone() for weight in self._model.parameters()]
        self.losses.append(loss)
        logger.info("Epoch %d, step %d: validation loss %.4f", len(self.losses), state.global_step, loss)
        if len(self.losses) - 1 - self.losses.index(min(self.losses)) >= self._patience:
            control.should_training_stop = True

    def on_save(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        torch.save((self.losses, self._best), _checkpoint_folder(args, state) / _BEST_FILE)

    def on_train_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        for weight, best in zip(self._model.parameters(), self._best, strict=True):
            weight.detach().copy_(best)
