"""How each kind of model is given a text, and what its outputs then mean."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from knn_pipeline.encoder.architectures import kind_of_model
from knn_pipeline.encoder.embeddings import word_embeddings
from knn_pipeline.encoder.prompts import PromptTokenizer, answer_tokens
from knn_pipeline.encoder.sentence_models import SentenceClassifier
from knn_pipeline.encoder.tokens import TextTokenizer, Tokens, Truncation, length_limit
from knn_pipeline.encoder.zero_shot import ZeroShotTokenizer, entailment_index, zero_shot_prompt
from knn_pipeline.errors import DataError, ModelError
from knn_pipeline.scoring.heads import Head
from knn_pipeline.types import Prompt, TextInput


@dataclass(frozen=True)
class Reading:
    """One way of asking one model.

    Attributes:
        given_tokenizer: The user's tokenizer, of which `tokenize` has a private copy.
        answers: The tokens of a language model's candidate labels.
        reserved: The positions that a causal model's answer takes.
    """

    model: PreTrainedModel
    given_tokenizer: PreTrainedTokenizerBase
    tokenize: TextTokenizer | PromptTokenizer
    head: Head
    prompt: Prompt | None = None
    answers: list[list[int]] = field(default_factory=list)
    reserved: int = 0

    def cutting(self, max_length: int, truncation: Truncation) -> Self:
        length_limit(self.model, self.given_tokenizer, max_length, reserved=self.reserved)
        return replace(self, tokenize=self.tokenize.cutting(max_length, truncation))

    def rows(self, inputs: Sequence[TextInput]) -> list[Tokens]:
        """The tokens of the inputs, all of which the model knows."""
        if isinstance(self.model, SentenceClassifier) and any(item.text_pair for item in inputs):
            raise DataError("A sentence classifier reads single texts, but an input is a pair. Join its two texts.")
        rows = self.tokenize(inputs)
        if self._known is not None and (token := max((max(row.ids) for row in rows), default=0)) >= self._known:
            raise ModelError(
                f"The token {self.given_tokenizer.convert_ids_to_tokens(token)!r} has the id {token}, but the model "
                f"has embeddings for {self._known} tokens only. Use the tokenizer that it was trained with, or call "
                "model.resize_token_embeddings(len(tokenizer)) and train it."
            )
        return rows

    @cached_property
    def _known(self) -> int | None:
        """The number of tokens that the model knows, if its tokenizer has more."""
        known = getattr(getattr(word_embeddings(self.model), "weight", None), "shape", [None])[0]
        return known if known is not None and known < len(self.tokenize.tokenizer) else None


def reading_for(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, max_length: int | None, prompt: Prompt | None
) -> Reading:
    if isinstance(model, SentenceClassifier):  # its library has set the tokenizer's length and its case
        tokenizer = model.tokenizer
    if tokenizer is None:
        raise ModelError("This model object does not say where its tokenizer is. Pass tokenizer= with it.")
    if tokenizer.vocab_size <= len(tokenizer.all_special_ids):  # what transformers makes of missing files
        raise ModelError("The tokenizer has no vocabulary. Save it beside the model: tokenizer.save_pretrained(...).")
    if prompt is not None:
        prompt.check()
    if kind_of_model(model) != "classifier":
        return _of_language_model(model, tokenizer, max_length, prompt or Prompt())
    limit = length_limit(model, tokenizer, max_length)
    if isinstance(model, SentenceClassifier) and max_length is None:
        limit = model.max_length
    if prompt is not None:
        prompt, entailment = zero_shot_prompt(prompt, model, model.config), entailment_index(model.config)
        assert entailment is not None
        head = Head("sigmoid" if prompt.multi_label else "softmax", tuple(prompt.candidate_labels))
        return Reading(model, tokenizer, ZeroShotTokenizer(tokenizer, limit, prompt, entailment), head, prompt)
    if isinstance(model, SentenceClassifier) and model.prefix:
        keeps_end = tokenizer.truncation_side == "left"
        prefixed = PromptTokenizer(tokenizer, Prompt(template=model.prefix + "{text}"), limit, keeps_end=keeps_end)
        return Reading(model, tokenizer, prefixed, _head(model.config))
    return Reading(model, tokenizer, TextTokenizer(tokenizer, limit), _head(model.config))


def _of_language_model(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, max_length: int | None, prompt: Prompt
) -> Reading:
    if prompt.hypothesis_template is not None or prompt.multi_label:
        raise ModelError(
            f"hypothesis_template= and multi_label= are for NLI models, and {type(model).__name__} is a language "
            "model. Ask it with prompt= (--prompt)."
        )
    seq2seq = kind_of_model(model) == "seq2seq_lm"
    answers = answer_tokens(tokenizer, prompt, seq2seq=seq2seq)
    reserved = 0 if seq2seq else max(map(len, answers), default=prompt.max_new_tokens)
    tokenize = PromptTokenizer(tokenizer, prompt, length_limit(model, tokenizer, max_length, reserved=reserved))
    head = Head("softmax" if answers else "generation", tuple(prompt.candidate_labels))
    return Reading(model, tokenizer, tokenize, head, prompt, answers, reserved)


def _head(config: PreTrainedConfig) -> Head:
    """The head as `text-classification` takes it."""
    names = {int(number): str(name) for number, name in (config.id2label or {}).items()}
    if sorted(names) != list(range(len(names))):
        raise ModelError(
            f"Expected the model's config.id2label to number its outputs from 0 to {len(names) - 1}, but its keys are "
            f"{sorted(names)[:10]}. Renumber them in the order of the outputs."
        )
    classes = tuple(name for _, name in sorted(names.items()))
    if config.problem_type == "regression":
        return Head("regression", classes)
    independent = config.problem_type == "multi_label_classification" or len(classes) == 1
    return Head("sigmoid" if independent else "softmax", classes)
