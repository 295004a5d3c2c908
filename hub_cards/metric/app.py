"""The metric's page: paste predictions, and see their calibration error and its bins."""

import json

import gradio as gr
from ece_core import calibration_bins, confidences_and_hits, expected_calibration_error

COLUMNS = ["lower", "upper", "count", "confidence", "accuracy"]


def measure(predictions, references, n_bins, binning):
    """Expected calibration error of predictions and references, each a JSON list."""
    try:
        confidences, hits = confidences_and_hits(json.loads(predictions), json.loads(references))
        bins = calibration_bins(confidences, hits, int(n_bins), binning=binning)
    except (json.JSONDecodeError, RecursionError):
        raise gr.Error("Expected two JSON lists, such as [0.9, 0.6] and [1, 0].") from None
    except ValueError as error:
        # Gradio shows a message as HTML, and this one may quote the input.
        raise gr.Error(str(error).replace("&", "&amp;").replace("<", "&lt;")) from None
    table = [[None if row[name] is None else round(row[name], 4) for name in COLUMNS] for row in bins]
    return expected_calibration_error(confidences, hits, int(n_bins), binning=binning), table


demo = gr.Interface(
    measure,
    inputs=[
        gr.Textbox("[[0.9, 0.1], [0.2, 0.8], [0.6, 0.4]]", label="Probability rows, or confidences", lines=4),
        gr.Textbox("[0, 1, 1]", label="Label ids, or 1 for right and 0 for wrong"),
        gr.Slider(1, 50, value=10, step=1, label="Bins"),
        gr.Radio(["equal-width", "equal-mass"], value="equal-width", label="Binning"),
    ],
    outputs=[gr.Number(label="ECE", precision=4), gr.Dataframe(headers=COLUMNS, label="Bins")],
    title="Expected calibration error",
    description="The mean gap between a classifier's confidence in its top label and how often that label is right.",
    api_name="ece",
    flagging_mode="never",
    analytics_enabled=False,
)

if __name__ == "__main__":
    demo.launch()
