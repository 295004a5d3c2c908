"""The one way to fine-tune: `Trainer` over batches that are drawn beforehand, with checkpoints that resume exactly."""

import hashlib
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


def fit(
    model: PreTrainedModel,
    loss: Callable[[Any], torch.Tensor],
    epochs: Sequence[Sequence[object]],
    work: Path,
    *,
    schedule: Callable[[int], float] | None = None,
    validation_loss: Callable[[], float] | None = None,
    patience: int = 0,
    **options: Any,
) -> list[float]:
    """Train in place with AdamW, from the last checkpoint in `work`, which the caller deletes afterwards.

    Args:
        loss: The loss on one batch.
        epochs: Each epoch's batches. `Trainer`'s own sampler would draw others after a resume within an epoch.
        schedule: The share of the learning rate at a step, in place of `Trainer`'s linear warm-up and decay.
        validation_loss: It is called after each epoch. Training stops after `patience` epochs without a lower one, and
            the model ends with the weights that gave the lowest.
        options: Further `TrainingArguments`.

    Returns:
        The validation loss after each epoch.
    """
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise KnnPipelineError("Training runs in one process. Start it without torchrun or accelerate launch.")
    for weight in model.parameters():  # Loaded weights may be views of their file, which Windows then cannot replace.
        weight.data = weight.data.clone()
    steps = [batch for batches in epochs for batch in batches]
    arguments = _Arguments(
        output_dir=str(work),
        num_train_epochs=1,
        per_device_train_batch_size=1,
        train_sampling_strategy="sequential",
        eval_strategy="steps" if validation_loss else "no",
        eval_steps=len(epochs[0]),
        save_strategy="steps" if validation_loss else "no",
        save_steps=len(epochs[0]),
        load_best_model_at_end=validation_loss is not None,
        use_cpu=model.device.type == "cpu",
        use_cache=getattr(model.config, "use_cache", False),  # `Trainer` writes this into the model's config.
        logging_strategy="no",
        report_to="none",
        disable_tqdm=True,
        remove_unused_columns=False,
        dataloader_pin_memory=False,
        **options,
    )
    arguments.place = model.device
    complete = [marker.parent for marker in work.glob(f"checkpoint-*/{_COMPLETE}")]
    last = max(complete, key=lambda folder: int(folder.name.removeprefix("checkpoint-")), default=None)
    logger.info("Training for %d steps on %s, from %s", len(steps), model.device, last or "the start")
    with progress("Training", len(steps), unit="steps") as advance:
        trainer = _Trainer(model, arguments, steps, loss, validation_loss, patience)
        trainer.add_callback(_Checkpoints(advance))
        if schedule:
            trainer.lr_scheduler = torch.optim.lr_scheduler.LambdaLR(trainer.create_optimizer(), schedule)
        trainer.train(resume_from_checkpoint=str(last) if last else None)
    model.train(False)
    if not all(weight.isfinite().all() for weight in model.parameters()):
        shutil.rmtree(work)
        raise _diverged("the weights are no longer finite")
    return trainer.losses


def work_folder(stem: Path, *inputs: object) -> Path:
    """Where a run keeps its checkpoints, by the `repr` of all that it depends on. Says so if others lie beside it."""
    work = stem.with_name(f"{stem.name}-{hashlib.sha256(repr(inputs).encode()).hexdigest()[:12]}")
    for other in stem.parent.glob(".*"):
        if other != work and other.name.rpartition("-")[0] == stem.name:
            logger.warning(
                "%s holds an unfinished run with other data, other options or another version of knn_pipeline. This "
                "run does not resume from it. Delete it if you no longer need it.",
                other,
            )
    return work


def _diverged(sign: str) -> ModelError:
    return ModelError(f"Training diverged: {sign}. Lower learning_rate= (--learning-rate).")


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


class _Trainer(Trainer):
    """Each item of its data set is the number of a step."""

    def __init__(
        self, model: PreTrainedModel, args: TrainingArguments, steps: Any, loss: Any, validation: Any, patience: int
    ) -> None:
        numbers: Any = range(len(steps))
        super().__init__(model, args, lambda items: {"step": items[0]}, numbers, eval_dataset=numbers)
        self.remove_callback(PrinterCallback)
        self.accelerator.device_placement = False
        self._steps, self._loss, self._validation_loss, self._patience = steps, loss, validation, patience

    @property
    def losses(self) -> list[float]:
        return [entry["eval_loss"] for entry in self.state.log_history if "eval_loss" in entry]

    def compute_loss(self, model: torch.nn.Module, inputs: dict[str, Any], *_: object, **__: object) -> Any:
        return self._loss(self._steps[inputs["step"]])

    @torch.no_grad()
    def evaluate(self, *_: object, **__: object) -> dict[str, float]:
        self.model_wrapped.eval()
        if not math.isfinite(loss := self._validation_loss()):
            raise _diverged(f"the validation loss is {loss}")
        self.log({"eval_loss": loss})
        logger.info("Epoch %d: validation loss %.4f", len(self.losses), loss)
        self.control.should_evaluate = False
        if len(self.losses) - 1 - self.losses.index(min(self.losses)) >= self._patience:
            # A run that resumed from a checkpoint of this step would not know that it had stopped.
            self.control.should_training_stop, self.control.should_save = True, False
        return {"eval_loss": loss}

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
        control.should_save |= time.monotonic() - self._saved_at >= CHECKPOINT_SECONDS

    def on_save(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        """Earlier checkpoints, but for the best, go only once this one is marked as whole."""
        work = Path(str(args.output_dir))
        kept = [work / f"checkpoint-{step}" for step in (state.global_step, state.best_global_step)]
        (kept[0] / _COMPLETE).touch()
        for earlier in set(work.glob("checkpoint-*")).difference(kept):
            shutil.rmtree(earlier)
        self._saved_at = time.monotonic()
