"""An NLI model as a zero-shot classifier: each candidate label becomes a hypothesis about the text.

The scores are those of `zero-shot-classification`. A text's vector is the mean of its vectors with each hypothesis.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from knn_pipeline.errors import DataError, ModelError
from knn_pipeline.models.transformer.hooks import Embeddings, Vectors
from knn_pipeline.models.transformer.tokens import (
    TextTokenizer,
    TokenBatch,
    Tokens,
    Truncation,
    bare_ids,
    rows_of,
    tokenized,
)
from knn_pipeline.types import Prompt, TextInput

_USUAL_HYPOTHESIS = "This example is {}."
_PREMISE = "text"


def entailment_index(config: PreTrainedConfig) -> int | None:
    """Which of an NLI model's outputs means entailment. None for any other classifier."""
    named = [*(config.label2id or {}).items(), *((name, index) for index, name in (config.id2label or {}).items())]
    return next((int(index) for name, index in named if str(name).lower().startswith("entail")), None)


def zero_shot_prompt(prompt: Prompt, model: nn.Module, config: PreTrainedConfig) -> Prompt:
    """`prompt` with its defaults filled in, if it is one that this classifier can be asked."""
    name, labels = type(model).__name__, prompt.candidate_labels
    if not labels or replace(prompt, candidate_labels=(), hypothesis_template=None, multi_label=False) != Prompt():
        raise ModelError(
            f"A prompt is for language models, and {name} is a classifier. Leave it out. An NLI model takes "
            "candidate_labels= (--candidate-label), and with them hypothesis_template= and multi_label=."
        )
    if entailment_index(config) is None:
        raise ModelError(
            f"Candidate labels need a language model or an NLI model, but {name} is a classifier with the labels "
            f"{list((config.id2label or {}).values())[:10]}. If one of them means entailment, name it so in the config."
        )
    template = _USUAL_HYPOTHESIS if prompt.hypothesis_template is None else prompt.hypothesis_template
    return replace(prompt, hypothesis_template=template, multi_label=prompt.multi_label or len(labels) == 1)


class ZeroShotTokenizer(TextTokenizer):
    """Gives each text one row, with the shortest hypothesis. `expand` makes one row for each hypothesis from that."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, max_length: int, prompt: Prompt, entailment: int) -> None:
        template = prompt.hypothesis_template or _USUAL_HYPOTHESIS
        hypotheses = [template.format(*[label] * template.count("{")) for label in prompt.candidate_labels]
        super().__init__(tokenizer, max_length)
        self._entailment, self._multi_label = entailment, prompt.multi_label
        pairs = tokenized(self.tokenizer, [TextInput(_PREMISE, hypothesis) for hypothesis in hypotheses])
        start = pairs[0].special.index(0) + len(bare_ids(self.tokenizer, _PREMISE))
        self._endings = [pair.part(range(start, len(pair.ids))) for pair in pairs]
        lengths = [len(ending.ids) for ending in self._endings]
        self._shortest, self._longest = min(lengths), max(lengths)
        self._hypothesis = hypotheses[lengths.index(self._shortest)]
        self._least = start + self._longest
        self._check_room()

    def __len__(self) -> int:
        return len(self._endings)

    def __call__(self, inputs: Sequence[TextInput]) -> list[Tokens]:
        if any(item.text_pair for item in inputs):
            raise DataError("A zero-shot classifier reads single texts, but an input is a pair. Join its two texts.")
        return super().__call__(inputs)

    def _check_room(self) -> None:
        super()._check_room()
        if self.max_length < getattr(self, "_least", 0):
            raise ModelError(
                f"The longest hypothesis leaves no room for a text within {self.max_length} tokens. Shorten it, or "
                "raise max_length= (--max-length)."
            )

    def _tokenize(self, inputs: list[TextInput], truncation: Truncation | None) -> list[Tokens]:
        pairs = [TextInput(item.text, self._hypothesis) for item in inputs]
        return [
            row._replace(
                special=row.special[: -self._shortest] + [1] * self._shortest,
                truncated=row.truncated or len(row.ids) - self._shortest + self._longest > self.max_length,
            )
            for row in super()._tokenize(pairs, truncation and "only_first")
        ]

    def expand(self, rows: Sequence[Tokens]) -> list[Tokens]:
        """Each row with every hypothesis in turn, and with as much of its text as then fits."""
        expanded = []
        for row in rows:
            premise = range(len(row.ids) - self._shortest)
            text = [i for i in premise if not row.special[i]][:: 1 if self._keeps_end else -1]
            for ending in self._endings:
                dropped = set(text[: max(0, len(premise) + len(ending.ids) - self.max_length)])
                kept = row.part([i for i in premise if i not in dropped])
                extras = {name: column + ending.extras[name] for name, column in kept.extras.items()}
                expanded.append(Tokens(kept.ids + ending.ids, kept.special + [1] * len(ending.ids), extras, False))
        return expanded

    def expand_batch(self, batch: TokenBatch, vectors: Tensor) -> tuple[list[Tokens], Embeddings]:
        """`expand` of a batch, in which the texts' tokens have the embeddings `vectors`."""
        rows = self.expand(rows_of(batch))
        width = max(len(row.ids) for row in rows)
        vectors = nn.functional.pad(vectors, (0, 0, 0, width - vectors.shape[1])).repeat_interleave(len(self), dim=0)
        premises = [len(row.ids) - len(self._endings[i % len(self)].ids) for i, row in enumerate(rows)]
        return rows, Embeddings(vectors, (torch.arange(width) < torch.tensor(premises)[:, None]).to(vectors.device))

    def reduce(self, logits: Tensor, vectors: Vectors) -> tuple[Tensor, Vectors]:
        """From the results of expanded rows, each text's logits (n, candidates) and its vectors."""
        shape = (len(logits) // len(self), len(self))
        vectors = {wanted: torch.unflatten(table, 0, shape).mean(1) for wanted, table in vectors.items()}
        if not logits.shape[1]:
            return logits[: shape[0]], vectors
        against = logits[:, -1 if self._entailment == 0 else 0] if self._multi_label else 0
        return torch.unflatten(logits[:, self._entailment] - against, 0, shape), vectors
