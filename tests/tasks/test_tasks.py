import itertools
import json
import math
import re

import numpy as np
import pytest

import seqmnist
from seqmnist.config import Config
from seqmnist.config.presets import collect_settings
from seqmnist.data.preprocessing import tokenizers
from seqmnist.data.records import Records
from seqmnist.tasks import make_task
from seqmnist.tasks.tag import extract_spans
from seqmnist.training.plan import make_plan
from tests.helpers import EXAMPLE_FILES, write_file

LONG_SENTENCE = "the quiet river often follows every early train and a heavy letter passes again"


@pytest.mark.parametrize("task", EXAMPLE_FILES)
def test_task_beats_baseline(get_trained_run, task):
    result = get_trained_run(task)
    score = result["val"][result.primary_metric]
    baseline = result["val"]["baseline"]
    if task == "lm":  # the baseline is the unigram perplexity
        assert score < 0.7 * baseline
    else:
        assert 1 - score < 0.5 * (1 - baseline)


@pytest.mark.parametrize("task", ["text", "tag", "segment"])
def test_padding_does_not_change_outputs(get_trained_run, task):
    model = seqmnist.load(get_trained_run(task)["run"])

    def predict_outputs(inputs):
        return model.evaluator.predict(
            model.task.encode(model.read_inputs(inputs), model.preprocessor)
        )

    unpadded = predict_outputs(["a film 我们"])
    padded = predict_outputs(["a film 我们", LONG_SENTENCE])
    np.testing.assert_allclose(padded[: len(unpadded)], unpadded, atol=1e-6)


@pytest.mark.parametrize("task", ["text", "tag", "segment", "lm"])
def test_predict_prints_one_line_per_input_from_any_source(run_cli, get_trained_run, task):
    inputs = ["a dull film", "", "unheard-of ʘ words", LONG_SENTENCE]
    command = ("predict", "--checkpoint", get_trained_run(task)["run"])
    output = run_cli(*command, *inputs).stdout
    assert output.count("\n") == 4
    assert output == run_cli(*command, stdin="\n".join(inputs) + "\n").stdout
    input_file = write_file("in.txt", "\r\n".join(inputs).encode("utf-16"))
    assert output == run_cli(*command, input_file).stdout
    assert output.split("\n")[3] + "\n" == run_cli(*command, LONG_SENTENCE).stdout
    assert len(json.loads(run_cli(*command, *inputs, "--json").stdout)) == 4


def test_frames_prediction_ignores_header_and_label_column(get_trained_run):
    model = seqmnist.load(get_trained_run("frames")["run"])
    frames = [[1.0, -1.0]] * 3 + [[0.0, 0.0]] * 3
    expected = model.predict([frames])
    assert expected[0]["labels"] == ["move"] * 3 + ["rest"] * 3
    for header, label_field in (("dx,dy\n", ""), ("dx,dy,label\n", ",x"), ("", ""), ("", ",x")):
        rows = "".join(f"{x},{y}{label_field}\n" for x, y in frames)
        assert model.predict(write_file("a.csv", header + rows)) == expected


def test_frames_task_classifies_whole_sequences():
    x = np.random.default_rng(0).normal(size=(80, 6, 2)) + (np.arange(80) % 2)[:, None, None] * 3
    np.savez("a.npz", x=x, y=np.arange(80) % 2)
    result = seqmnist.train(task="frames", data="a.npz", per_sequence=True, hidden=8, steps=40)
    predictions = seqmnist.load(result["run"]).predict(list(x[:4]))
    assert [prediction["label"] for prediction in predictions] == list("0101")


def test_single_recording_is_split_by_position_and_windowed():
    rows = "".join(f"{index}.5,{'ab'[index // 7 % 2]}\n" for index in range(1000))
    plan = make_plan(
        collect_settings({"task": "frames", "data": write_file("a.csv", "x,label\n" + rows)})
    )
    assert plan.splits["val"].records.items[0][[0, -1], 0].tolist() == [900.5, 999.5]
    sampler = plan.task.make_sampler(plan.splits["train"].examples)
    assert sampler.max_batch_shape[1] == plan.config.window


def test_unknown_label_counts_as_error_and_is_reported(get_trained_run):
    rows = "label,text\nGOOD,a fine film\nbad,a dull film\nmixed,a film\n"
    evaluation = seqmnist.load(get_trained_run("text")["run"]).evaluate(write_file("a.csv", rows))
    assert evaluation.metrics["count"] == 3
    assert evaluation.metrics["accuracy"] == 2 / 3
    merge_note, unknown_label_note = evaluation.notes
    assert "'GOOD' into 'good'" in merge_note
    assert "'mixed'" in unknown_label_note


@pytest.mark.parametrize("spelling", [None, False])
def test_spelling_channels_distinguish_unknown_words(spelling):
    stems = ["".join(letters) for letters in itertools.product("bcdfg", "aeiou", "klmnp")]
    inflections = {"name": str.title, "verb": "{}ing".format, "noun": str}
    rows = "".join(
        f"{label},the {inflect(stem)}\n" for stem in stems for label, inflect in inflections.items()
    )
    data = write_file("a.csv", "label,text\n" + rows)
    result = seqmnist.train(task="text", data=data, spelling=spelling, hidden=12, steps=150)
    predictions = seqmnist.load(result["run"]).predict(["the Zyx", "the zyxing", "the zyx"])
    if spelling is None:
        assert [prediction["label"] for prediction in predictions] == ["name", "verb", "noun"]
    else:
        assert predictions[0] == predictions[1] == predictions[2]


def test_uppercase_and_title_case_texts_are_lowercased(get_trained_run):
    model = seqmnist.load(get_trained_run("text")["run"])
    assert model.config.spelling
    lowercase, uppercase, title_case = model.predict(
        ["a dull film, 2nd", "A DULL FILM, 2ND", "A Dull Film, 2nd"]
    )
    assert uppercase == lowercase
    assert title_case == lowercase


def test_text_without_spaces_gets_no_spelling_channels():
    rows = "".join(f"{index % 2},我们看电影{index}\n" for index in range(20))
    plan = make_plan(
        collect_settings({"task": "text", "data": write_file("a.csv", "label,text\n" + rows)})
    )
    assert list(plan.preprocessor.vocabularies) == ["token", "pair"]


def test_single_class_is_rejected():
    path = write_file(
        "a.csv", "label,text\n" + "".join(f"same,text {index}\n" for index in range(20))
    )
    with pytest.raises(seqmnist.InputError, match="every label is 'same'"):
        seqmnist.train(task="text", data=path)


def test_text_without_spaces_is_tokenized_by_character():
    assert tokenizers.split_words("我爱ＮＢＡ, café हिन्दी") == [
        "我",
        "爱",
        "nba",
        ",",
        "café",
        "हिन्दी",
    ]
    assert tokenizers.choose_token_unit(tokenizers.split_words("ACGT" * 20)) == "characters"


@pytest.mark.parametrize("scheme", ["bmes", "bis"])
def test_segment_decoder_matches_exhaustive_search(scheme):
    task = make_task(Config(task="segment", tag_scheme=scheme))
    rng = np.random.default_rng(0)
    classes = scheme.upper()
    # Every segmentation of 7 characters that has a word boundary at offset 3.
    candidates = []
    for boundary_count in range(7):
        for boundaries in itertools.combinations(range(1, 7), boundary_count):
            if 3 in boundaries:
                words = [
                    "x" * (end - start) for start, end in itertools.pairwise([0, *boundaries, 7])
                ]
                tags = task.target_encoder.get_target_labels(Records("", [words]))
                candidates.append([classes.index(tag) for tag in tags])
    for _ in range(20):
        scores = rng.normal(size=(7, len(classes)))
        best = candidates[scores[np.arange(7), candidates].sum(axis=1).argmax()]
        assert task.decoder.decode_outputs(scores, np.array([3, 4])).tolist() == best


def test_segmentation_preserves_input_characters_and_spaces(get_trained_run):
    model = seqmnist.load(get_trained_run("segment")["run"])
    full_width, half_width, spaced = model.predict(["我们喜欢数学！", "我们喜欢数学!", "我 们喜欢"])
    assert full_width["words"] == ["我们", "喜欢", "数学", "！"]
    assert half_width["words"] == ["我们", "喜欢", "数学", "!"]
    assert spaced["words"][0] == "我"


def test_segment_metrics_count_whole_words(get_trained_run):
    model = seqmnist.load(get_trained_run("segment")["run"])
    metrics = model.evaluate(write_file("a.txt", "我们 喜欢数学 。\n")).metrics  # 4 are predicted
    assert metrics["precision"] == 2 / 4
    assert metrics["recall"] == 2 / 3
    assert metrics["f1"] == pytest.approx(4 / 7)
    assert metrics["unseen_words"] == 1
    assert metrics["unseen_recall"] == 0


def test_unsegmented_text_is_rejected_for_evaluation(get_trained_run):
    with pytest.raises(seqmnist.InputError, match="has no labels"):
        seqmnist.load(get_trained_run("segment")["run"]).evaluate(
            write_file("a.txt", "我们喜欢数学。\n" * 5)
        )


def test_spans_follow_conlleval():
    tags = ["B-PER", "I-PER", "B-PER", "O", "I-LOC", "I-ORG", "S-X", "B-X", "E-X"]
    expected = [
        (0, 2, "PER"),
        (2, 3, "PER"),
        (4, 5, "LOC"),
        (5, 6, "ORG"),
        (6, 7, "X"),
        (7, 9, "X"),
    ]
    assert sorted(extract_spans([tags])) == expected


def test_span_tags_use_f1_and_no_class_weights(get_trained_run, data_directory):
    text = (data_directory / "tagged.conll").read_text()
    text = re.sub("DET|NOUN|VERB|ADV", "O", text).replace("ADJ", "B-X")
    result = get_trained_run("tag", data=str(write_file("bio.conll", text).absolute()))
    scores = result["val"]
    low, high = scores["f1_interval"]
    assert scores["per_class"][1]["count"] > 0.8 * scores["count"]  # of the tag O
    assert result.primary_metric == "f1"
    assert scores["baseline"] == 0
    assert 0.8 < low < scores["f1"] <= high
    assert seqmnist.load(result["run"]).config.class_weights == "none"
    assert "f1" not in get_trained_run("tag")["val"]


def test_perplexity_uses_full_history_of_each_token(get_trained_run):
    model = seqmnist.load(get_trained_run("lm")["run"])
    metrics = model.evaluate(
        write_file("a.txt", "the river opens\n\na film\n"), batch_size=2
    ).metrics
    assert metrics["count"] == 7
    token_ids = model.encode(["the river opens\na film\n"])[0][0, :, 0]
    outputs = model.evaluator.engine.predict(token_ids[None, :-1, None], np.array([7], np.int32))[0]
    log_likelihoods = outputs[np.arange(7), token_ids[1:]]
    assert metrics["perplexity"] == pytest.approx(math.exp(-np.mean(log_likelihoods)), rel=1e-5)
    assert 2 ** metrics["bits_per_token"] == pytest.approx(metrics["perplexity"])


def test_byte_model_scores_every_byte_and_generates_utf8():
    data = write_file("a.txt", "né\n" * 400)
    result = seqmnist.train(task="lm", data=data, tokens="bytes", hidden=24, steps=100)
    model = seqmnist.load(result["run"])
    assert model.generate("né\n" * 3, length=4, temperature=0) == "né\n" * 4
    unseen_text = "漢字 <eos>\n\nZ\n"
    evaluation = model.evaluate(write_file("b.txt", unseen_text))
    assert evaluation.metrics["count"] == len(unseen_text.encode())
    assert not evaluation.notes  # no token is outside the vocabulary
    with pytest.raises(seqmnist.InputError, match="bytes is for --task lm"):
        seqmnist.train(task="text", data=data, tokens="bytes")


@pytest.mark.parametrize("engine", ["fused", "keras"])
def test_batched_prompts_match_streaming(get_trained_run, engine):
    model = seqmnist.load(get_trained_run("lm")["run"], engine=engine)
    prompts = ["the river opens", "a", "the film\na river"] * 50
    predictions = model.predict(prompts)
    for prompt, prediction in zip(prompts[-3:], predictions[-3:], strict=True):
        assert prediction["top"] == pytest.approx(model.stream().step(prompt)["top"], rel=1e-4)


def test_language_model_learns_long_range_dependency():
    sounds = {"cat": "purrs", "dog": "barks", "cow": "moos", "owl": "hoots"}
    animals = np.random.default_rng(0).choice(list(sounds), 600)
    data = write_file(
        "a.txt", "".join(f"{animal} over there {sounds[animal]}\n" for animal in animals)
    )
    result = seqmnist.train(task="lm", data=data, hidden=24, steps=300, lr=0.02, dropout=0)
    # One token in five is a choice of 4: a perplexity of 1.32. Without memory two are: 1.74.
    assert result["val"]["perplexity"] < 1.5
    assert result["val"]["accuracy"] > 0.8  # the most frequent token has an accuracy of 0.2
    predictions = seqmnist.load(result["run"]).predict(
        [f"{animal} over there" for animal in sounds]
    )
    assert [prediction["label"] for prediction in predictions] == list(sounds.values())


@pytest.mark.parametrize("unit", ["words", "characters"])
def test_generate_is_deterministic_given_seed(get_trained_run, unit):
    model = seqmnist.load(get_trained_run("lm", tokens=unit)["run"])
    text = model.generate("the", length=40, seed=0)
    assert model.generate("the", length=40, seed=0) == text
    assert model.generate("the", length=40, seed=1) != text
    assert text.startswith("the")
    assert "<" not in text
    if unit == "characters":
        assert len(text) == 43
    else:
        assert len(text.split()) + text.count("\n") == 41
    assert model.generate(temperature=0, seed=1) == model.generate(temperature=0, seed=2)


def test_language_model_sample_is_seeded_and_keeps_whole_lines():
    records = Records("a", [f"line {index} ends here" for index in range(1000)])
    sample, other_sample = (
        make_task(Config(task="lm", seed=seed)).splitter.sample_records(records, 0.05)
        for seed in (0, 1)
    )
    assert sample.items != other_sample.items
    assert set(sample.items) < set(records.items)
    assert len(set(sample.items)) == len(sample)
    assert len(sample) == pytest.approx(50, abs=8)


def test_single_line_corpus_is_split_at_word_boundary():
    plan = make_plan(
        collect_settings({"task": "lm", "data": write_file("a.txt", "alpha beta gamma " * 500)})
    )
    assert set(plan.preprocessor.labels) == {"<unk>", "<eos>", "alpha", "beta", "gamma"}
    assert sum(len(split.examples.targets) for split in plan.splits.values()) == 1502


def test_penn_treebank_has_standard_token_counts(corpora_directory):
    plan = make_plan(collect_settings({"data": corpora_directory / "lm"}, "ptb-small"))
    assert len(plan.preprocessor.labels) == 10_000
    assert [len(split.examples.targets) for split in plan.splits.values()] == [
        929_589,
        73_760,
        82_430,
    ]


@pytest.mark.parametrize(("run_length", "expected"), [(20, True), (300, False)])
def test_standardize_each_is_default_only_for_recordings_with_mixed_classes(run_length, expected):
    y = (np.arange(3000) // run_length % 2).reshape(10, 300)
    x = (y + np.arange(10)[:, None] * 9.0)[..., None]
    np.savez("a.npz", x=x, y=y)
    plan = make_plan(collect_settings({"task": "frames", "data": "a.npz"}))
    assert plan.config.standardize_each == expected
    assert (plan.splits["val"].examples.inputs.std() == pytest.approx(1)) == expected
