"""How each kind of model is given a text, bare, in a prompt or with hypotheses, and what its outputs then mean."""

import copy
import re
import threading
from bisect import bisect_right
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from datetime import date
from itertools import compress, permutations
from typing import Any, Self

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from knn_pipeline.errors import DataError, ModelError
from knn_pipeline.models.interface import check_inputs
from knn_pipeline.models.transformer.architectures import kind_of_model
from knn_pipeline.models.transformer.hooks import Embeddings, word_embeddings
from knn_pipeline.models.transformer.model_copy import model_errors
from knn_pipeline.models.transformer.sentence_classifier import SentenceClassifier
from knn_pipeline.models.transformer.tokens import IDS, SPECIAL, Tokens, Truncation
from knn_pipeline.scoring.heads import Head
from knn_pipeline.types import Prompt, Span, TextInput

_USUAL_LENGTH = 512
_NO_LIMIT = 10**9  # tokenizers that state no limit say 1e30
_CHARACTERS_PER_TOKEN = 6
# A cut can change the tokens just before it: WordPiece, for one, gives up on a word only at its 101st character.
_MARGIN_TOKENS = 128
_PROBE_TEXTS = [TextInput("The food was good but it came late."), TextInput("It was good.")]
_PROBE_TOKENS = 16
_FIELD = re.compile(r"\{(text|text_pair)\}")
# Some chat templates print today's date, which would move every key overnight.
_TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_FIXED_DAY = date(2025, 1, 1)
_USUAL_HYPOTHESIS = "This example is {}."
_ZERO_SHOT_ROWS = 4_096  # rows with hypotheses at a time, whose vectors are held until they are averaged

# For each token of a row, its text (0, or 1 for the pair) and the offset there at which it ends. Others have text -1.
_Places = list[tuple[int, int]]
_NO_TEXT = (-1, 0)
# Runs the model on rows, and gives their logits and then each representation's vectors.
_Run = Callable[[Sequence[Tokens], Embeddings | None], list[Tensor]]


class InputFormat:
    """Tokenizes and cuts as `text-classification` does, with a private copy of the tokenizer.

    Attributes:
        max_length: The most tokens of a row. `cutting` sets it.
        answers: The tokens of a language model's candidate labels.
    """

    max_length: int
    prompt: Prompt | None = None
    answers: Sequence[list[int]] = ()
    _reserved = 0  # the positions that a causal model's answer takes

    def __init__(self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, head: Head) -> None:
        self._model, self.tokenizer, self.head = model, copy.deepcopy(tokenizer), head
        self.lock = threading.Lock()  # A call may change the tokenizer's own settings, so two must not overlap.
        self._truncation: Truncation = "longest_first"
        self._keeps_end = tokenizer.truncation_side == "left"
        self._takes_pairs = not isinstance(model, SentenceClassifier)
        self._least = tokenizer.num_special_tokens_to_add(pair=True) + 2
        self._known_tokens = getattr(getattr(word_embeddings(model), "weight", None), "shape", [0])[0]
        self._lacks_tokens = 0 < self._known_tokens < len(tokenizer)
        config = model.config.get_text_config()
        positions = max(getattr(config, "max_position_embeddings", 0) or getattr(config, "max_seq_len", 0) or 0, 0)
        table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
        if positions and (padding := getattr(table, "padding_idx", None)) is not None:
            positions -= padding + 1  # RoBERTa counts positions from after its padding index
        self._positions = positions or _NO_LIMIT

    def cutting(self, max_length: int | None, truncation: Truncation = "longest_first") -> Self:
        """The same format with another cut. None stands for as many tokens as the model takes."""
        most = self._positions - self._reserved
        if max_length is not None and not 1 <= max_length <= most:
            raise ModelError(
                f"Expected max_length= (--max-length) from 1 to {most} for this model, but got {max_length}."
            )
        other, limit = copy.copy(self), min(most, int(self.tokenizer.model_max_length))
        other.max_length = max_length or (limit if limit + self._reserved < _NO_LIMIT else _USUAL_LENGTH)
        other._truncation = truncation
        if other.max_length < self._least:
            raise ModelError(
                f"Within {other.max_length} tokens, what is put around a text leaves no room for it.",
                f"Raise max_length= (--max-length) to {self._least} or more, or shorten the prompt if there is one.",
            )
        return other

    def rows(self, inputs: Sequence[TextInput]) -> tuple[list[Tokens], list[bool]]:
        """The tokens of the inputs, all of which the model knows, and whether each input was cut."""
        check_inputs(inputs)
        parts = list(map(self._shortened, inputs))
        rows = [row if row[IDS] else self._lone_token() for row in self._tokenize(parts)] if parts else []
        truncated = [len(row[IDS]) > self.max_length for row in rows]
        for i in compress(range(len(rows)), truncated):
            rows[i] = _without(rows[i], self._dropped(self._places(parts[i], rows[i])))
        if self._lacks_tokens and (token := max((max(row[IDS]) for row in rows), default=0)) >= self._known_tokens:
            raise ModelError(
                f"The token {self.tokenizer.convert_ids_to_tokens(token)!r} has the id {token}, but the model has "
                f"embeddings for {self._known_tokens} tokens only. Use the tokenizer that it was trained with, or call "
                "model.resize_token_embeddings(len(tokenizer)) and train it."
            )
        return rows, truncated

    def characters_read(self, item: TextInput) -> list[int]:
        """The offsets in an input's two texts up to which their tokens are kept."""
        part, read = self._shortened(item), [len(text or "") for text in item]
        places = self._places(part, self._tokenize([part])[0])
        dropped = set() if self._keeps_end else self._dropped(places)
        for field in {places[i][0] for i in dropped}:
            ends = [end for i, (own, end) in enumerate(places) if own == field and i not in dropped]
            read[field] = max(ends, default=0) if self.tokenizer.is_fast else self._end(part[field] or "", len(ends))
        return read

    def probe(self) -> list[Tokens]:
        """Rows of bare text for trial passes: one, a shorter one, and one as long as the first."""
        most = min(self._positions, _PROBE_TOKENS)
        with model_errors(self.tokenizer, "a plain text"):
            long, short = InputFormat._tokenize(self, _PROBE_TEXTS, truncation=True, max_length=most)
        tokens = list(zip(long[IDS], long[SPECIAL], strict=True))
        own = [token for token, special in tokens if not special]
        return [long, short, long | {IDS: [token if special else own.pop() for token, special in tokens]}]

    def run(self, run: _Run, rows: Sequence[Tokens], vectors: Tensor | None = None) -> list[Tensor]:
        """The results of the rows, whose tokens have the embeddings `vectors` if those are given."""
        return run(rows, None if vectors is None else Embeddings(vectors, [len(row[IDS]) for row in rows]))

    def _shortened(self, item: TextInput) -> TextInput:
        """An input that gives the same tokens as `item` once both are cut. Little of a huge text is then tokenized."""
        if item.text_pair and not self._takes_pairs:
            raise DataError("This model reads single texts, but an input is a pair. Join its two texts.")
        size = _CHARACTERS_PER_TOKEN * (self.max_length + _MARGIN_TOKENS)
        while any(is_long := [len(text or "") > size for text in item]):
            # Of two long texts the longer keeps the odd token, so the shorter has to be counted to its end.
            if not all(is_long):
                long, other = (item.text, item.text_pair or "") if is_long[0] else (item.text_pair or "", item.text)
                part = long[-size:] if self._keeps_end else long[:size]
                if self._count(part) - _MARGIN_TOKENS > max(self.max_length, self._count(other)):
                    return item._replace(text=part) if is_long[0] else item._replace(text_pair=part)
            size *= 2
        return item

    def _call(self, *texts: Any, **options: Any) -> Any:
        with self.lock:
            return self.tokenizer(*texts, verbose=False, **options)

    def _tokenize(self, inputs: Sequence[TextInput], **options: Any) -> list[Tokens]:
        """The rows, uncut. One call of a tokenizer takes either single texts or pairs."""
        rows: dict[int, Tokens] = {}
        for count in (1, 2):
            if chosen := [i for i, item in enumerate(inputs) if 1 + bool(item.text_pair) == count]:
                texts = ([inputs[i][field] for i in chosen] for field in range(count))
                encoded = self._call(*texts, return_special_tokens_mask=True, return_attention_mask=False, **options)
                rows |= {i: {name: column[place] for name, column in encoded.items()} for place, i in enumerate(chosen)}
        return [rows[i] for i in range(len(inputs))]

    def _places(self, item: TextInput, row: Tokens) -> _Places:
        own = ((field, end) for field, text in enumerate(item) for end in self._ends(text or ""))
        return [_NO_TEXT if special else next(own, _NO_TEXT) for special in row[SPECIAL]]

    def _dropped(self, places: _Places) -> set[int]:
        """The positions of the tokens that a row loses, one by one from whichever text is the longer."""
        order = sorted(range(len(places)), key=places.__getitem__)[:: -1 if self._keeps_end else 1]
        fields = {"longest_first": (0, 1), "only_first": (0,), "only_second": (1,)}[self._truncation]
        texts = [[i for i in order if places[i][0] == field] for field in fields]
        # Of two texts that are cut, a fast tokenizer leaves an odd token to the longer, and a slow one to the first.
        texts = sorted(texts, key=len) if self.tokenizer.is_fast else texts[::-1]
        if (excess := len(places) - self.max_length) >= max(1, sum(map(len, texts))):
            raise DataError(
                f"With truncation={self._truncation!r}, what may not be cut fills all {self.max_length} tokens.",
                "Use truncation=True, or raise max_length= (--max-length).",
            )
        return {max(texts, key=len).pop() for _ in range(excess)}

    def _ends(self, text: str) -> list[int]:
        """The offset at which each token of a bare text ends. A slow tokenizer does not say, and gets zeros."""
        encoded = self._call(text, add_special_tokens=False)
        return [end for _, end in encoded.encodings[0].offsets] if encoded.encodings else [0] * len(encoded[IDS])

    def _count(self, text: str) -> int:
        return len(self._ends(text))

    def _end(self, text: str, tokens: int) -> int:
        """The length of the longest start of `text` that has at most so many tokens."""
        return bisect_right(range(1, len(text) + 1), tokens, key=lambda end: self._count(text[:end]))

    def _lone_token(self) -> Tokens:
        """What stands for an empty text where the tokenizer adds nothing, as GPT-2's does: a model needs one token."""
        for token in (self.tokenizer.bos_token_id, self.tokenizer.eos_token_id):
            if token is not None:
                return {IDS: [token], SPECIAL: [1]}
        raise DataError(
            "A text gave no tokens, and the tokenizer has no start token to stand for it. Remove that text."
        )


class TemplateFormat(InputFormat):
    """Tokenizes a template with the texts in it. Only the texts are cut, unless it is the start of a row that goes."""

    def __init__(self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, head: Head, prompt: Prompt) -> None:
        if not tokenizer.is_fast:
            raise ModelError(f"A prompt needs a tokenizer that gives offsets; {type(tokenizer).__name__} does not.")
        super().__init__(model, tokenizer, head)
        self._pieces = _FIELD.split(_full_template(tokenizer, prompt))  # template text and field names, in turn
        self._chat = prompt.chat
        self._least = len(self._call("".join(self._pieces[::2]), add_special_tokens=not self._chat)[IDS]) + 1

    def _tokenize(self, inputs: Sequence[TextInput], **options: Any) -> list[Tokens]:
        return [{IDS: ids, SPECIAL: [int(one == _NO_TEXT) for one in places]} for ids, places in self._encode(inputs)]

    def _places(self, item: TextInput, row: Tokens) -> _Places:
        return self._encode([item], from_start=self._keeps_end)[0][1]

    def _encode(self, inputs: Sequence[TextInput], *, from_start: bool = False) -> list[tuple[list[int], _Places]]:
        """Each input's tokens and their places. `from_start` counts the template before a text as a part of that."""
        prompts, spans = zip(*map(self._fill, inputs), strict=True)
        encoded = self._call(list(prompts), add_special_tokens=not self._chat, return_offsets_mapping=True)

        def place(end: int, own: list[Span]) -> tuple[int, int]:
            # A token that runs on from a text into the template belongs to the template.
            inside = (span for span in own if (0 if from_start else span.start) < end <= span.end)
            return next(((span.field, end - span.start) for span in inside), _NO_TEXT)

        rows = zip(encoded[IDS], encoded["offset_mapping"], spans, strict=True)
        return [(ids, [place(end, own) for _, end in offsets]) for ids, offsets, own in rows]

    def _fill(self, item: TextInput) -> tuple[str, list[Span]]:
        if "text_pair" in self._pieces[1::2] and item.text_pair is None:
            raise DataError(
                "The prompt has {text_pair}, but an input is a single text.", "Give pairs (--text-pair-column)."
            )
        if item.text_pair and "text_pair" not in self._pieces[1::2]:
            raise DataError("An input is a pair of texts, but the prompt has no {text_pair}. Add it to the template.")
        filled, spans = self._pieces[0], []
        for field, following in zip(self._pieces[1::2], self._pieces[2::2], strict=True):
            text = getattr(item, field)
            spans.append(Span(item._fields.index(field), len(filled), len(filled) + len(text)))
            filled += text + following
        return filled, spans


class LanguageModelFormat(TemplateFormat):
    """The outputs are the candidate labels' log-probabilities. Without any, the model generates its answer."""

    def __init__(self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, prompt: Prompt) -> None:
        labels = prompt.candidate_labels
        if prompt.hypothesis_template is not None or prompt.multi_label:
            raise ModelError(
                f"hypothesis_template= and multi_label= are for NLI models, and {type(model).__name__} is a language "
                "model. Ask it with prompt= (--prompt)."
            )
        if isinstance(labels, str) or len(labels) == 1:
            raise ModelError(f"Expected two or more candidate labels, but got {labels!r}.")
        if prompt.max_new_tokens < 1:
            raise ModelError(f"Expected max_new_tokens of at least 1, but got {prompt.max_new_tokens}.")
        super().__init__(model, tokenizer, Head("softmax" if labels else "generation", tuple(labels)), prompt)
        self.prompt, self._keeps_end = prompt, False
        self.answers = list(map(self.answer_tokens, labels))
        if not model.config.is_encoder_decoder:
            self._reserved = max(map(len, self.answers), default=prompt.max_new_tokens)
        for (label, tokens), (other, longer) in permutations(zip(labels, self.answers, strict=True), 2):
            if tokens == longer[: len(tokens)]:
                raise ModelError(
                    f"The tokens of the candidate label {other!r} begin with those of {label!r}, so it could never be "
                    "the likelier. Reword one of them."
                )

    def answer_tokens(self, text: str) -> list[int]:
        """The tokens that the model would generate for this answer. An empty one is the end token."""
        end, before = [self.tokenizer.eos_token_id or 0], "text".join(self._pieces[::2])
        if self._model.config.is_encoder_decoder:
            return self._call(text_target=text)[IDS] or end
        answer = text if before[-1].isspace() or self._chat or not text else f" {text}"
        # Tokenize in context where that leaves the prompt's tokens alone: SentencePiece adds a space to a lone word.
        start, whole, alone = self._call([before, before + answer, answer], add_special_tokens=False)[IDS]
        return (whole[len(start) :] if whole[: len(start)] == start else alone) or end


class ZeroShotFormat(InputFormat):
    """An NLI model as a classifier, with the scores of `zero-shot-classification`: each label becomes a hypothesis.

    A text's row has the shortest hypothesis. It is run with each in turn, and its vectors are the means of those runs.
    """

    def __init__(self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, prompt: Prompt) -> None:
        name, labels = type(model).__name__, prompt.candidate_labels
        if not labels or replace(prompt, candidate_labels=(), hypothesis_template=None, multi_label=False) != Prompt():
            raise ModelError(
                f"A prompt is for language models, and {name} is a classifier. Leave it out. An NLI model takes "
                "candidate_labels= (--candidate-label), and with them hypothesis_template= and multi_label=."
            )
        if (entailment := entailment_index(model.config)) is None:
            raise ModelError(
                f"Candidate labels need a language model or an NLI model, but {name} is a classifier with the labels "
                f"{list(_head(model.config).names[:10])}. If one of them means entailment, name it so in the config."
            )
        template, multi_label = prompt.hypothesis_template or _USUAL_HYPOTHESIS, prompt.multi_label or len(labels) == 1
        super().__init__(model, tokenizer, Head("sigmoid" if multi_label else "softmax", tuple(labels)))
        self.prompt = replace(prompt, hypothesis_template=template, multi_label=multi_label)
        self._entailment, self._takes_pairs = entailment, False
        hypotheses = [template.format(*[label] * template.count("{")) for label in labels]
        pairs = super()._tokenize([TextInput("text", hypothesis) for hypothesis in hypotheses])
        start = pairs[0][SPECIAL].index(0) + self._count("text")
        self._endings = [_without(pair, range(start)) | {SPECIAL: [1] * (len(pair[IDS]) - start)} for pair in pairs]
        lengths = [len(ending[IDS]) for ending in self._endings]
        self._hypothesis, self._shortest = hypotheses[lengths.index(min(lengths))], min(lengths)
        self._least, self._spare = start + max(lengths), max(lengths) - min(lengths)

    def rows(self, inputs: Sequence[TextInput]) -> tuple[list[Tokens], list[bool]]:
        rows, truncated = super().rows(inputs)
        pairs = zip(rows, truncated, strict=True)
        return rows, [cut or len(row[IDS]) + self._spare > self.max_length for row, cut in pairs]

    def run(self, run: _Run, rows: Sequence[Tokens], vectors: Tensor | None = None) -> list[Tensor]:
        count, parts = len(self._endings), []
        for start in range(0, len(rows), step := max(1, _ZERO_SHOT_ROWS // count)):
            pairs = [(self._ending_in(row, one), one) for row in rows[start : start + step] for one in self._endings]
            embeddings = None
            if vectors is not None:
                premises = [len(row[IDS]) - len(ending[IDS]) for row, ending in pairs]
                embeddings = Embeddings(vectors[start : start + step].repeat_interleave(count, dim=0), premises)
            tables = run([row for row, _ in pairs], embeddings)
            logits, *found = (torch.unflatten(table, 0, (len(pairs) // count, count)) for table in tables)
            parts.append([self._entailed(logits), *(table.mean(1) for table in found)])
        return [torch.cat(tables) for tables in zip(*parts, strict=True)]

    def _entailed(self, logits: Tensor) -> Tensor:
        """Each text's logits (n, candidates), from the model's (n, candidates, outputs)."""
        if not logits.shape[2]:
            return logits[:, 0]
        against = logits[..., -1 if self._entailment == 0 else 0] if self.head.kind == "sigmoid" else 0
        return logits[..., self._entailment] - against

    def _tokenize(self, inputs: Sequence[TextInput], **options: Any) -> list[Tokens]:
        rows = super()._tokenize([TextInput(item.text, self._hypothesis) for item in inputs])
        return [row | {SPECIAL: row[SPECIAL][: -self._shortest] + [1] * self._shortest} for row in rows]

    def _ending_in(self, row: Tokens, ending: Tokens) -> Tokens:
        """The row with another hypothesis, and with as much of its text as then fits."""
        row = {name: column[: -self._shortest] + ending[name] for name, column in row.items()}
        if len(row[IDS]) <= self.max_length:
            return row
        return _without(row, self._dropped([_NO_TEXT if special else (0, 0) for special in row[SPECIAL]]))


def input_format(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, max_length: int | None, prompt: Prompt | None
) -> InputFormat:
    if tokenizer.vocab_size <= len(tokenizer.all_special_ids):  # what transformers makes of missing files
        raise ModelError("The tokenizer has no vocabulary. Save it beside the model: tokenizer.save_pretrained(...).")
    if prompt is not None:
        prompt.check()
    if kind_of_model(model) != "classifier":
        return LanguageModelFormat(model, tokenizer, prompt or Prompt()).cutting(max_length)
    if isinstance(model, SentenceClassifier) and max_length is None:
        max_length = model.max_length
    if prompt is not None:
        return ZeroShotFormat(model, tokenizer, prompt).cutting(max_length)
    if isinstance(model, SentenceClassifier) and model.prefix:
        prefixed = Prompt(template=model.prefix + "{text}")
        return TemplateFormat(model, tokenizer, _head(model.config), prefixed).cutting(max_length)
    return InputFormat(model, tokenizer, _head(model.config)).cutting(max_length)


def entailment_index(config: PreTrainedConfig) -> int | None:
    """Which of an NLI model's outputs means entailment. None for any other classifier."""
    named = [*(config.label2id or {}).items(), *((name, index) for index, name in (config.id2label or {}).items())]
    return next((int(index) for name, index in named if str(name).lower().startswith("entail")), None)


def _without(row: Tokens, dropped: Collection[int]) -> Tokens:
    return {name: [value for i, value in enumerate(column) if i not in dropped] for name, column in row.items()}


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
