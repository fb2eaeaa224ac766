import pytest

from seqmnist.config import Config
from seqmnist.config.presets import collect_settings
from seqmnist.data.records import Records
from seqmnist.tasks import make_task, token_task
from seqmnist.tasks.text import TextTask
from seqmnist.training.plan import make_plan


def make_records():
    return Records("texts", ["One two three", "four five six seven"], ["a", "b"])


def test_training_texts_are_tokenized_once(tmp_path, monkeypatch):
    texts = [f"text number {index} of class {index % 2}" for index in range(60)]
    path = tmp_path / "texts.csv"
    path.write_text("text,label\n" + "".join(f"{text},c{text[-1]}\n" for text in texts))
    tokenized = []
    monkeypatch.setattr(TextTask, "tokenize", lambda _, text: tokenized.append(text) or [text])
    make_plan(collect_settings({"task": "text", "data": path}))
    assert sorted(tokenized) == sorted(texts)


@pytest.mark.parametrize(
    ("options", "expected"), [({"max_length": 2}, [2, 2]), ({"tokens": "characters"}, [13, 19])]
)
def test_other_options_do_not_reuse_fitted_tokens(options, expected):
    records = make_records()
    preprocessor = make_task(Config(task="text")).fit_preprocessor(records)
    examples = make_task(Config(task="text", **options)).encode(records, preprocessor)
    assert examples.lengths.tolist() == expected


def test_fitted_tokens_are_freed_with_their_records():
    keys_before = set(token_task._pending_features)
    make_task(Config(task="text")).fit_preprocessor(make_records())
    assert set(token_task._pending_features) <= keys_before
