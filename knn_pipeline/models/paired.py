"""Any predictor together with a sentence encoder, which gives the vectors that the predictor lacks."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self, Unpack
from uuid import uuid4

import numpy as np
import torch
from numpy.typing import NDArray

from knn_pipeline.cutting import part_read, words
from knn_pipeline.errors import ModelError
from knn_pipeline.limits import MAX_TEXT_CHARACTERS
from knn_pipeline.models.interface import Encoded, Encoder, Predictor, Targets, check_inputs, delegated
from knn_pipeline.models.sentence_encoder import DEFAULT_EMBEDDER, SentenceEncoder, load_embedder
from knn_pipeline.models.transformer.loading import choose_device
from knn_pipeline.options import Encoding
from knn_pipeline.scoring.vote import Floats
from knn_pipeline.types import DeviceLike, ModelIdentity, Precision, Prompt, Representation, Span, TextInput

_SENTENCE = Representation(1, "ffn_output", "mean")


@dataclass(eq=False)
class Paired(Encoder):
    """Its one vector is the sentence encoder's, which is loaded when a vector is first needed.

    Attributes:
        max_length: The most words of each text, since the predictor's tokens are not known.
    """

    predictor: Predictor
    embedder_name: str | ModelIdentity | None = None
    place: DeviceLike = None
    hub_options: Mapping[str, Any] = field(default_factory=dict, repr=False)
    max_length: int = MAX_TEXT_CHARACTERS

    num_layers, sites, site_paths = 1, (_SENTENCE.site,), {}
    default_pooling, poolings = _SENTENCE.pooling, (_SENTENCE.pooling,)
    head = delegated("predictor.head")
    identity = delegated("predictor.identity")
    prompt = delegated("predictor.prompt")
    noise = delegated("predictor.noise")
    is_language_model = delegated("predictor.is_language_model")
    difference = delegated("predictor.difference")
    expect = delegated("predictor.expect")
    hidden_size = delegated("embedder.hidden_size")

    @cached_property
    def embedder(self) -> SentenceEncoder:
        return load_embedder(self.embedder_name or DEFAULT_EMBEDDER, self.device, **self.hub_options)

    @property
    def device(self) -> torch.device:
        return choose_device(self.place)

    @cached_property
    def vector_fingerprint(self) -> str:
        # Probes cannot show that two functions answer alike everywhere, so no other build uses this one's checkpoints.
        return repr((self.embedder.vector_fingerprint, uuid4()))

    def refuses(self, inputs: Sequence[TextInput]) -> NDArray[np.bool_]:
        return self.predictor.refuses(self._read(inputs))

    def configured(self, prompt: Prompt | None, max_length: int | None) -> Self:
        predictor = self.predictor.configured(prompt, None)
        return replace(self, predictor=predictor, max_length=max_length or MAX_TEXT_CHARACTERS)

    def check(self, representation: Representation) -> None:
        if representation != _SENTENCE:
            raise ModelError(
                "This model gives only its scores, so a sentence encoder gives the vectors. Leave out layer=, site= "
                "and pooling=, and choose the encoder with embedder= (--embedder)."
            )

    def resolve_precision(
        self, precision: Precision, probe_inputs: Sequence[TextInput], representations: Sequence[Representation]
    ) -> Precision:
        return self.embedder.resolve_precision(precision, probe_inputs, [self.embedder.representation])

    def characters_read(self, inputs: Sequence[TextInput]) -> NDArray[np.int64]:
        def end(one: TextInput, field: int) -> int:
            length = len(one[field] or "")
            unread = words(one, Span(field, 0, length))[self.max_length :] if length > self.max_length else []
            return unread[0].start if unread else length

        check_inputs(inputs)
        return np.array([(end(one, 0), end(one, 1)) for one in inputs], np.int64).reshape(-1, 2)

    def fits(self, inputs: Sequence[TextInput]) -> NDArray[np.bool_]:
        return np.array([one == part for one, part in zip(inputs, self._read(inputs), strict=True)], bool)

    def encode(
        self,
        inputs: Sequence[TextInput],
        representations: Sequence[Representation],
        *,
        predict: bool = True,
        **options: Unpack[Encoding],
    ) -> Encoded:
        read, vectors, precision = self._read(inputs), {}, options.get("precision", "exact")
        for representation in representations:
            self.check(representation)
            vectors[representation] = self.embedder.sentences(["\n".join(filter(None, one)) for one in read], precision)
        encoded = Encoded(truncated=np.zeros(len(inputs), bool))
        if predict:
            encoded = self.predictor.predict(read, **options)
        return replace(encoded, vectors=vectors, truncated=encoded.truncated | ~self.fits(inputs))

    def log_odds(self, inputs: Sequence[TextInput], targets: Targets, **options: Unpack[Encoding]) -> Floats:
        return self.predictor.log_odds(self._read(inputs), targets, **options)

    def _read(self, inputs: Sequence[TextInput]) -> list[TextInput]:
        return list(map(part_read, inputs, self.characters_read(inputs).tolist()))
