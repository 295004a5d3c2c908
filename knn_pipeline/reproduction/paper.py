"""What the paper reports: Goto, Deguchi, Kamigaito and Watanabe, IPSJ SIG-NL 261 (2024), as given in its slides."""

from typing import NamedTuple

from knn_pipeline.types import Site


class Setting(NamedTuple):
    """One point of the grid. The paper always takes the first token's vector."""

    layer: int
    site: Site
    k: int
    temperature: float


MATTHEWS_CORRELATION = 0.514

SITES: tuple[Site, ...] = ("ffn_input", "ffn_output")
KS = (8, 16, 32, 64, 128, 256, 512, 1024)
TEMPERATURES = (0.001, 0.01, 0.1, 1.0, 10.0, 100.0, 1000.0)

SETTINGS = {
    "phenomenon": Setting(2, "ffn_input", 32, 1.0),
    "paradigm": Setting(4, "ffn_output", 16, 1.0),
    "error_type": Setting(4, "ffn_output", 16, 1.0),
}
ECE = {"phenomenon": 0.0127, "paradigm": 0.0114, "error_type": 0.0116}

# The first four labels of each distribution, spelt as in BLiMP's files.
CASE_STUDIES = {
    "The mothers of Cheryl does bake.": {
        "phenomenon": {
            "subject_verb_agreement": 0.4272,
            "ACCEPTABLE": 0.4053,
            "argument_structure": 0.1126,
            "npi_licensing": 0.0548,
        },
        "paradigm": {
            "distractor_agreement_relational_noun": 0.5424,
            "ACCEPTABLE": 0.2735,
            "npi_present_2": 0.0484,
            "intransitive": 0.0469,
        },
        "error_type": {"VERB:SVA": 0.4614, "CORRECT": 0.2735, "OTHER": 0.1279, "ADV": 0.0484},
    },
    "Jane sees some mirror that shocks Katherine.": {
        "phenomenon": {
            "ACCEPTABLE": 0.5496,
            "determiner_noun_agreement": 0.2389,
            "filler_gap_dependency": 0.1774,
            "binding": 0.0341,
        },
        "paradigm": {
            "ACCEPTABLE": 0.5496,
            "determiner_noun_agreement_with_adj_irregular_2": 0.1504,
            "wh_questions_subject_gap": 0.1057,
            "wh_questions_object_gap": 0.0717,
        },
        "error_type": {"CORRECT": 0.5496, "DET": 0.2096, "DET,PRON": 0.1057, "OTHER": 0.0671},
    },
}
