"""How a label set with few labelled rows tells its reasons apart: by a passage's cosine to each one's prototype.

A prototype starts as the sentence encoder's vector of the reason's name and description. Passages that people labelled
are added to it, and so is the mean of the unlabelled passages that are nearest to it. A guessed label is never read, so
a wrong guess cannot feed itself from one edit to the next.
"""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray
from scipy.spatial.distance import cdist
from scipy.special import expit, logit, softmax

from knn_pipeline.matmul import wide_product
from knn_pipeline.scoring.labels import Labels
from knn_pipeline.scoring.vote import Floats, Ids, Vectors, sum_by_label, unit

# Beside the definitions, which count 1: what each confirmed passage counts, and all unlabelled ones together.
_CONFIRMED_WEIGHT, _UNLABELLED_WEIGHT = 0.5, 2.0
# Of a name's vector from sentences, beside each row that defines the reason: without a description, and with one.
_NAME_WEIGHT, _DESCRIBED_NAME_WEIGHT = 2.0, 0.5
# Beside confirmed passages, a name counts fully if some stored passage is this near to it, and hardly at all under the
# first cosine. So a code such as "c7" does no harm. Labels have no say in it, since the confirmed ones are the hardest.
_MEANINGLESS, _MEANINGFUL = 0.2, 0.35
_ROUNDS, _LEAST_TO_JOIN, _FEW_PASSAGES = 3, 0.3, 2
# With few texts, the mean is drawn towards that of the stock sentences, as if by so many more.
_CENTRING, _PASSAGES_TO_CENTRE, _STOCK_WEIGHT = 0.7, 50, 8
# The rest are on the scale of cosines. A difference in tone is the squared distance between the model's scores.
_TEMPERATURE = 0.05
_MANY_REASONS = 12  # Among more, some name leads by chance, so the temperature rises.
_TONE_PENALTY = 0.1
# One confirmed passage speaks for its reason too, less than the prototype does. So a correction holds for its like.
_ONE_PASSAGE_PENALTY = 0.25
# The cosine from which a passage is near a reason. Sentences lie nearer to each other than to a name.
_NEAR_A_NAME, _NEAR_SENTENCES = 0.25, 0.35
_STILL_A_CANDIDATE = 6.0  # So many temperatures short of near, a reason keeps half of its share.
# "It came fast" is near "late delivery", so a passage to which the model gives the other answer is never sure. That
# holds among a few answers, and where the reason's is not just what the model says of any text, as "not spam" is.
_OTHER_SIDE_PENALTY, _MOST_SIDES, _UNUSUAL = 2.0, 3, 0.05
# "Not dirty at all" is near "dirty room", and "a wonderful hotel" near "great location". Such a passage is doubted too,
# as far as it is nearer to the name's denial, or to a general remark, by more than these.
_DENIAL_MARGIN, _GENERAL_MARGIN = 0.03, 0.2
# The last so many stock sentences are general remarks. They give no reason, unless a name says nearly the same.
GENERAL_REMARKS, _NEARLY_THE_SAME = 45, 0.6


@dataclass(frozen=True, eq=False)
class Prototypes:
    """Keys are split into `embeddings` and `tones`, the model's scores from 0 to 1.

    Attributes:
        mean: What all passages share, and is taken off before any cosine.
        centres: (labels, d). That of the null label, or of a reason with nothing to go by, is 0.
        sided: (labels,), whether each reason's tone says which answer its passages get.
        denials: (labels, d), the way from each name to its denial. It is shorter where people have labelled passages.
        near: (labels,), the cosine from which a passage is near each reason.
        confirmed: The topics of the passages that people labelled, each with one of `confirmed_labels`.
        others: The topics of stock sentences on many subjects.
    """

    mean: Floats
    centres: Floats
    tones: Floats
    sided: NDArray[np.bool_]
    denials: Floats
    near: Floats
    confirmed: Floats
    confirmed_labels: Ids
    others: Floats

    @classmethod
    def of(
        cls,
        embeddings: Vectors,
        tones: Vectors,
        names: Vectors,
        denials: Vectors,
        others: Vectors,
        usual_tone: Vectors,
        rows: Ids,
        labels: Labels,
        shares: Floats,
    ) -> "Prototypes":
        """From stored passages, the positions of their `rows`, and their `shares` in those rows' labels.

        Args:
            names: (labels, d), the vector of each label's name, or 0.
            denials: (labels, d), the way from each name's vector to that of its denial.
        """
        defining = np.zeros(len(rows), bool) if labels.defining is None else labels.defining[rows]
        unlabelled, count = labels.unlabelled[rows], len(labels.names)
        guessed = defining | unlabelled
        held = sum_by_label(np.ones((len(rows), 1)), labels.ids[rows, None], shares[:, None], count)
        named, known = (held > 0) * defining[:, None], held * ~guessed[:, None] * _CONFIRMED_WEIGHT
        usual = (_STOCK_WEIGHT * others.mean(axis=0) + embeddings.sum(axis=0)) / (_STOCK_WEIGHT + len(embeddings))
        mean = _CENTRING * (embeddings.mean(axis=0) if unlabelled.sum() >= _PASSAGES_TO_CENTRE else usual).astype(float)
        topics, written = unit(embeddings - mean), unit(names - mean) * names.any(axis=1, keepdims=True)
        written *= np.where(named.sum(axis=0) > 1, _DESCRIBED_NAME_WEIGHT, _NAME_WEIGHT)[:, None]
        written = unit(named.T @ topics + written)
        nearest = (topics[~defining] @ written.T).max(axis=0, initial=-1)
        meaning = np.interp(nearest, (_MEANINGLESS, _MEANINGFUL), (0.01, 1))
        meaning = np.where(known.any(axis=0), np.maximum(meaning, np.median(meaning)), 1)  # Codes come as a set.
        anchors, weights = meaning[:, None] * written + known.T @ topics, meaning * named + known
        # A confirmed row in which no passage holds a reason gets the id `count`, which stands for none.
        confirmed = np.flatnonzero(~guessed & ((held.max(axis=1) >= 0.5) | ~np.isin(rows, rows[held.any(axis=1)])))
        # A mean of log-odds, so that a name which the model half misreads yields to a description that it is sure of.
        sides = expit(weights.T @ logit(tones.clip(0.001, 0.999)) / np.maximum(weights.sum(axis=0), 1e-9)[:, None])
        found = cls(
            mean=mean,
            centres=unit(anchors),
            tones=sides,
            sided=(np.square(sides - usual_tone).sum(axis=1) > _UNUSUAL) & (tones.shape[1] <= _MOST_SIDES),
            denials=denials * (meaning / (1 + known.sum(axis=0)))[:, None],
            near=np.full(count, _NEAR_A_NAME),
            confirmed=topics[confirmed],
            confirmed_labels=np.where(held[confirmed].any(axis=1), held[confirmed].argmax(axis=1), count),
            others=unit(others - mean),
        )
        joining = np.zeros((int(unlabelled.sum()), count))
        for _ in range(_ROUNDS if len(joining) else 0):
            chances, cosines, opposed = found._compare(topics[unlabelled], tones[unlabelled])
            joining = chances * np.where(cosines > _LEAST_TO_JOIN, cosines, 0) * (1 - opposed)
            pull = joining.T @ topics[unlabelled] / (joining.sum(axis=0)[:, None] + _FEW_PASSAGES)
            found = replace(found, centres=unit(anchors + _UNLABELLED_WEIGHT * pull))
        sentences = joining.sum(axis=0) + known.sum(axis=0)
        return replace(
            found, near=found.near + (_NEAR_SENTENCES - _NEAR_A_NAME) * sentences / (sentences + _FEW_PASSAGES)
        )

    def judge(self, embeddings: Vectors, tones: Vectors) -> tuple[Floats, Floats]:
        """Each passage's (n, labels) shares, of which the rest is no reason, and its closeness to each reason."""
        chances, cosines, opposed = self._compare(topics := unit(embeddings - self.mean), tones)
        closeness = (cosines - self.near) / _TEMPERATURE
        general = _nearest(topics, self._apart(self.others[-GENERAL_REMARKS:], _NEARLY_THE_SAME))
        denied = (wide_product(topics, self.denials.T) - _DENIAL_MARGIN) / _TEMPERATURE
        # A passage that is far from the reason anyway is doubted no further, so that it remains a candidate.
        vague = np.minimum((general - cosines - _GENERAL_MARGIN) / _TEMPERATURE, closeness + _OTHER_SIDE_PENALTY)
        other_side = _OTHER_SIDE_PENALTY * (opposed > 0.5**2)  # The scores are over a half apart.
        doubt = np.clip(np.maximum(denied, vague), other_side, _OTHER_SIDE_PENALTY)
        doubted = np.where(doubt > 0, np.minimum(closeness, 0) - doubt, closeness)
        return chances * expit(closeness + _STILL_A_CANDIDATE), doubted

    def _compare(self, topics: Floats, tones: Vectors) -> tuple[Floats, Floats, Floats]:
        """Each (n, labels): the chance of being the nearest reason, the cosine, and how far the tone is opposed.

        A passage that is more like a sentence on some other subject loses the difference once more.
        """
        cosines = np.where(self.centres.any(axis=1), wide_product(topics, self.centres.T), -1)
        nearest = np.full((len(self.centres) + 1, len(topics)), -1.0)
        np.maximum.at(nearest, self.confirmed_labels, wide_product(topics, self.confirmed.T).T - _ONE_PASSAGE_PENALTY)
        apart = cdist(tones, self.tones, "sqeuclidean") * (cosines > nearest[:-1].T)
        cosines = np.maximum(cosines, nearest[:-1].T)
        temperature = _TEMPERATURE * max(np.log(len(self.centres)) / np.log(_MANY_REASONS), 1)
        chances = softmax(np.column_stack([cosines - _TONE_PENALTY * apart, nearest[-1]]) / temperature, axis=1)
        subjects, general = np.split(self.others, [-GENERAL_REMARKS])
        rival = _nearest(topics, np.vstack([self._apart(subjects, self.near), self._apart(general, _NEARLY_THE_SAME)]))
        return chances[:, :-1], cosines - np.maximum(rival - cosines, 0), np.minimum(apart / 2, 1) * self.sided

    def _apart(self, topics: Floats, cosine: Floats | float) -> Floats:
        """Those that are under this cosine to every reason."""
        return np.asarray(topics[(wide_product(topics, self.centres.T) < cosine).all(axis=1)])


def _nearest(topics: Floats, others: Floats) -> Floats:
    """(n, 1): each topic's largest cosine to any of the others."""
    return np.asarray(wide_product(topics, others.T).max(axis=1, keepdims=True, initial=-1))
