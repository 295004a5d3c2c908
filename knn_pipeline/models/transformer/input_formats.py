"""How each kind of model is given a text, bare or in a prompt, and what its outputs then mean."""

import copy
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import date
from functools import cached_property
from itertools import permutations
from typing import Self

from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from knn_pipeline.errors import DataError, ModelError
from knn_pipeline.models.transformer.architectures import kind_of_model
from knn_pipeline.models.transformer.hooks import word_embeddings
from knn_pipeline.models.transformer.sentence_classifier import SentenceClassifier
from knn_pipeline.models.transformer.tokens import (
    TOKENIZER_LOCK,
    TextTokenizer,
    Tokens,
    Truncation,
    bare_ids,
    length_limit,
    lengths_of,
    lone_token,
    shortened,
)
from knn_pipeline.models.transformer.zero_shot import ZeroShotTokenizer, entailment_index, zero_shot_prompt
from knn_pipeline.scoring.heads import Head
from knn_pipeline.types import Prompt, TextInput

_FIELD = re.compile(r"\{(text|text_pair)\}")
# Some chat templates print today's date, which would move every key overnight.
_TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_FIXED_DAY = date(2025, 1, 1)

_Span = tuple[int, int]


class PromptTokenizer:
    """Tokenizes whole prompts. A long one loses the end of its longest text, and never a token of the template.

    Args:
        keeps_end: Cut a long prompt from its very start instead, as sentence-transformers does with left truncation.
    """

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, prompt: Prompt, max_length: int, *, keeps_end: bool = False
    ) -> None:
        if not tokenizer.is_fast:
            raise ModelError(
                f"A language model needs a tokenizer that gives offsets; {type(tokenizer).__name__} does not."
            )
        self.tokenizer = copy.deepcopy(tokenizer)
        self.prompt = prompt
        self.max_length, self._keeps_end = max_length, keeps_end
        self._pieces = _FIELD.split(_full_template(tokenizer, prompt))  # template text and field names, in turn
        self._takes_pair = "text_pair" in self._pieces[1::2]
        bare = self.tokenizer("".join(self._pieces[::2]), add_special_tokens=not prompt.chat, verbose=False)
        self._least = len(bare["input_ids"]) + 1
        if max_length < self._least:
            raise self._no_room()

    def cutting(self, max_length: int, truncation: Truncation) -> Self:
        """The same tokenizer with another cut."""
        if truncation != "longest_first":
            raise ModelError(f"In a prompt the longer text is cut first. Leave out truncation={truncation!r}.")
        other = copy.copy(self)
        other.max_length = max_length
        if max_length < self._least:
            raise other._no_room()
        return other

    def __call__(self, inputs: Sequence[TextInput]) -> list[Tokens]:
        return [row for row, _ in self._tokenize(inputs)]

    def characters_read(self, inputs: Sequence[TextInput]) -> list[tuple[int, int]]:
        """For each input, the offsets in its two texts up to which their tokens are kept."""
        return [read for _, read in self._tokenize(inputs)]

    def _tokenize(self, inputs: Sequence[TextInput]) -> list[tuple[Tokens, tuple[int, int]]]:
        if not inputs:
            return []
        parts = (
            shortened(item, self.max_length, lambda text: len(bare_ids(self.tokenizer, text)), keep_end=self._keeps_end)
            for item in inputs
        )
        prompts, spans = zip(*map(self._fill, parts), strict=True)
        with TOKENIZER_LOCK:
            encoded = self.tokenizer(
                list(prompts), add_special_tokens=not self.prompt.chat, return_offsets_mapping=True, verbose=False
            )
        rows = zip(inputs, encoded["input_ids"], encoded["offset_mapping"], spans, strict=True)
        return [self._cut(*row) for row in rows]

    def _fill(self, item: TextInput) -> tuple[str, list[_Span]]:
        if self._takes_pair and item.text_pair is None:
            raise DataError(
                "The prompt has {text_pair}, but an input is a single text.", "Give pairs (--text-pair-column)."
            )
        if item.text_pair and not self._takes_pair:
            raise DataError("An input is a pair of texts, but the prompt has no {text_pair}. Add it to the template.")
        filled, spans = self._pieces[0], []
        for field, following in zip(self._pieces[1::2], self._pieces[2::2], strict=True):
            text = getattr(item, field)
            spans.append((len(filled), len(filled) + len(text)))
            filled += text + following
        return filled, spans

    def _cut(
        self, item: TextInput, ids: list[int], offsets: list[_Span], spans: list[_Span]
    ) -> tuple[Tokens, tuple[int, int]]:
        if not ids:
            return lone_token(self.tokenizer), lengths_of(item)
        # A token that runs on from a text into the template belongs to the template.
        texts = [[i for i, (_, end) in enumerate(offsets) if start < end <= stop] for start, stop in spans]
        in_text = {i for text in texts for i in text}
        excess = len(ids) - self.max_length
        if excess > len(in_text):
            raise self._no_room()
        whole = [len(text) for text in texts]
        if self._keeps_end:
            dropped = set([i for i, (_, end) in enumerate(offsets) if end][: max(excess, 0)])
        else:
            dropped = {max(texts, key=len).pop() for _ in range(excess)}
        kept = [i for i in range(len(ids)) if i not in dropped]
        read = {"text": 0, "text_pair": 0}
        for field, (start, _), text, tokens in zip(self._pieces[1::2], spans, texts, whole, strict=True):
            end = offsets[text[-1]][1] - start if text else 0
            read[field] = max(read[field], len(getattr(item, field)) if len(text) == tokens else end)
        row = Tokens([ids[i] for i in kept], [int(i not in in_text) for i in kept], {}, bool(dropped))
        return row, (read["text"], read["text_pair"])

    def _no_room(self) -> ModelError:
        return ModelError(
            f"The prompt's template leaves no room for a text within {self.max_length} tokens. Shorten it, or raise "
            "max_length= (--max-length)."
        )


def answer_tokens(tokenizer: PreTrainedTokenizerBase, prompt: Prompt, *, seq2seq: bool) -> list[list[int]]:
    """The tokens that the model would generate for each candidate label; for `seq2seq`, up to the end token."""
    labels = prompt.candidate_labels
    if isinstance(labels, str) or len(labels) == 1:
        raise ModelError(f"Expected two or more candidate labels, but got {labels!r}.")
    if prompt.max_new_tokens < 1:
        raise ModelError(f"Expected max_new_tokens of at least 1, but got {prompt.max_new_tokens}.")
    answers = tokens_of_answers(copy.deepcopy(tokenizer), prompt, labels, seq2seq=seq2seq)
    for (label, tokens), (other, longer) in permutations(zip(labels, answers, strict=True), 2):
        if tokens == longer[: len(tokens)]:
            raise ModelError(
                f"The tokens of the candidate label {other!r} begin with those of {label!r}, so it could never be the "
                "likelier. Reword one of them."
            )
    return answers


def tokens_of_answers(
    tokenizer: PreTrainedTokenizerBase, prompt: Prompt, texts: Sequence[str], *, seq2seq: bool
) -> list[list[int]]:
    """The tokens that the model would generate for each text. An empty one is the end token."""
    if seq2seq:
        found = {text: tokenizer(text_target=text)["input_ids"] for text in set(texts)}
    else:
        before = _FIELD.sub("text", _full_template(tokenizer, prompt))
        space = "" if before[-1].isspace() or prompt.chat else " "
        found = {text: _continuation(tokenizer, before, space + text) if text else [] for text in set(texts)}
    return [found[text] or [tokenizer.eos_token_id or 0] for text in texts]


def _continuation(tokenizer: PreTrainedTokenizerBase, before: str, answer: str) -> list[int]:
    """Tokenize in context where that leaves the prompt's tokens alone: SentencePiece adds a space to a lone word."""
    start, whole, alone = tokenizer([before, before + answer, answer], add_special_tokens=False)["input_ids"]
    return list(whole[len(start) :] if whole[: len(start)] == start else alone)


def _full_template(tokenizer: PreTrainedTokenizerBase, prompt: Prompt) -> str:
    if not prompt.chat:
        return prompt.template
    if not tokenizer.chat_template:
        raise ModelError("The prompt asks for a chat, but this tokenizer has no chat template. Use a plain prompt.")
    template = _TODAY.sub(lambda call: repr(_FIXED_DAY.strftime(call[2])), tokenizer.get_chat_template())
    message = {"role": "user", "content": prompt.template}
    return str(
        tokenizer.apply_chat_template([message], chat_template=template, tokenize=False, add_generation_prompt=True)
    )


@dataclass(frozen=True)
class InputFormat:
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
    answers: Sequence[list[int]] = ()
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


def input_format(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, max_length: int | None, prompt: Prompt | None
) -> InputFormat:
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
        return InputFormat(model, tokenizer, ZeroShotTokenizer(tokenizer, limit, prompt, entailment), head, prompt)
    if isinstance(model, SentenceClassifier) and model.prefix:
        keeps_end = tokenizer.truncation_side == "left"
        prefixed = PromptTokenizer(tokenizer, Prompt(template=model.prefix + "{text}"), limit, keeps_end=keeps_end)
        return InputFormat(model, tokenizer, prefixed, _head(model.config))
    return InputFormat(model, tokenizer, TextTokenizer(tokenizer, limit), _head(model.config))


def _of_language_model(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, max_length: int | None, prompt: Prompt
) -> InputFormat:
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
    return InputFormat(model, tokenizer, tokenize, head, prompt, answers, reserved)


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
