"""Exports a model for serving, and runs the folder as a user would."""

import json

import numpy as np
import onnxruntime
import transformers

from bertjax import export
from bertjax.config import ExportConfig, Predicting
from bertjax.tasks.decisions import calibrated


class Served:
    def __init__(self, model, out, format="onnx", **options):
        config = ExportConfig(model=str(model), out=str(out), format=format, **options)
        self.result, self.folder = export.run(config), out
        self.about = json.loads((out / "serving.json").read_text())
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(out)
        if format == "onnx":
            self.session = onnxruntime.InferenceSession(out / "model.onnx")

    def encode(self, *texts, **options):
        return self.tokenizer(*texts, padding=True, return_tensors="np", **options)

    def run(self, inputs):
        if self.about["file"] == "model.onnx":
            return self.session.run(None, dict(inputs))
        return [*map(np.asarray, export.stablehlo.runner(self.folder)(dict(inputs)).values())]


def assert_near(name, served, expected, tolerance=1e-4):
    served, expected = np.asarray(served), np.asarray(expected)
    print(f"{name}: largest difference {np.abs(served - expected).max():.1e}")
    np.testing.assert_allclose(served, expected, rtol=0, atol=tolerance)


def assert_same_scores(name, served, model, items, encodings):
    """Compares the logits of a batch with those that `predict` turns into its predictions."""
    task, predictor = model._predicting(Predicting())
    logits = np.stack(outputs, -1) if len(outputs := served.run(encodings)) > 1 else outputs[0]
    ours, theirs = [], []
    for row, (_, encoded, [scores]) in enumerate(predictor.read(task, items)):
        [sequence] = encoded.sequences
        real = encodings["attention_mask"][row] > 0
        np.testing.assert_array_equal(encodings["input_ids"][row][real], sequence.tokens)
        theirs.append(logits[row][real][sequence.marks] if logits.ndim == 3 else logits[row, None])
        ours.append(calibrated(task.setting.spec, scores))
    assert_near(name, np.concatenate(theirs), np.concatenate(ours))
