"""Class probabilities that exceed `MAX_CHUNK_FLOATS` are computed in chunks."""

import pytest

import seqmnist
from seqmnist.evaluation import evaluator
from tests.helpers import make_task_options


@pytest.mark.parametrize("task", ["text", "tag", "segment"])
def test_chunked_scores_and_predictions_equal_unchunked(task, data_directory, monkeypatch):
    options = make_task_options(task, data_directory) | {"steps": 3, "progress": False}
    inputs = ["a dull film", "the quiet river 喜欢数学", "x"] * 20
    model = seqmnist.load(seqmnist.train(**options)["run"])
    expected_scores = model.evaluate().metrics
    expected_predictions = model.predict(inputs)

    max_chunk_floats = 40 * len(model.preprocessor.labels) if model.task.per_step else 8
    predict = evaluator.Evaluator.predict

    def predict_bounded(self, examples, *arguments):
        outputs = predict(self, examples, *arguments)
        assert outputs.size <= 2 * max_chunk_floats or len(examples) == 1
        return outputs

    monkeypatch.setattr(evaluator, "MAX_CHUNK_FLOATS", max_chunk_floats)
    monkeypatch.setattr(evaluator.Evaluator, "predict", predict_bounded)
    assert model.evaluate().metrics == expected_scores
    assert model.predict(inputs) == expected_predictions
    result = seqmnist.train(**options)
    assert seqmnist.load(result["run"]).evaluate().metrics == result["val"]
