"""Names in a sentence. A chat model writes one from a few of a group's errors, and checks it on other rows."""

from collections.abc import Sequence

import numpy as np

from knn_pipeline.analysis.discovery.regions import FALSE_ALARMS
from knn_pipeline.analysis.discovery.results import REGIONS, Description, Discovery, Group
from knn_pipeline.analysis.discovery.slices import fisher
from knn_pipeline.analysis.discovery.space import EmbeddedTable
from knn_pipeline.models.interface import Encoder
from knn_pipeline.scoring.vote import Ids
from knn_pipeline.types import Prompt, TextInput

WRITING = Prompt(chat=True, max_new_tokens=32)
_JUDGING = Prompt(chat=True, candidate_labels=("yes", "no"))
_SHOWN, _CHECKED, _CHARACTERS, _LEAST_FIT = 8, 20, 300, 0.6


def described(found: Discovery, table: EmbeddedTable, writer: Encoder, seed: int) -> Discovery:
    """Each group of similar rows gets a description, which becomes its name if it holds."""
    judge, draw, groups = writer.configured(_JUDGING, None), np.random.default_rng(seed), list[Group]()
    for group in found.groups:
        if group.kind not in REGIONS:
            groups.append(group)
            continue
        members, inputs = np.searchsorted(table.positions, group.rows), table.texts_of(group.kind)
        shown = members[np.isin(members, table.distinct)][: min(_SHOWN, len(members) // 2)]
        listed = "\n".join(f"- {text}" for text in _texts(inputs, shown))
        question = f"{listed}\n\nIn one short sentence, what do these texts have in common?"
        (reply,) = _answers(writer, [TextInput(question)])
        sentence = reply.strip().partition("\n")[0]
        own, others = np.intersect1d(members, table.distinct), np.setdiff1d(table.distinct, members)
        own, others = (draw.permutation(rows)[:_CHECKED] for rows in (np.setdiff1d(own, shown), others))
        questions = [
            TextInput(f"Text: {text}\nDescription: {sentence}\n\nDoes the description fit the text? Answer yes or no.")
            for text in _texts(inputs, np.concatenate([own, others]))
        ]
        fits, inside = np.array(_answers(judge, questions)) == "yes", np.arange(len(questions)) < len(own)
        shares = [float(fits[rows].sum() / max(rows.sum(), 1)) for rows in (inside, ~inside)]
        holds = bool(sentence) and shares[0] >= _LEAST_FIT and fisher(inside, fits) <= FALSE_ALARMS
        name = sentence if holds and sentence not in [one.name for one in groups] else group.name
        description = Description(sentence=sentence, fits=shares[0], fits_others=shares[1], holds=holds)
        groups.append(group.model_copy(update={"name": name, "description": description}))
    return found.model_copy(update={"groups": groups})


def _answers(model: Encoder, questions: Sequence[TextInput]) -> list[str]:
    return model.predictions(model.predict(questions)).names


def _texts(inputs: Sequence[TextInput], rows: Ids) -> Sequence[str]:
    return [" ".join(" ".join(filter(None, inputs[row])).split())[:_CHARACTERS] for row in rows]
