"""Predict the next word, character or byte of plain text."""

import dataclasses
import itertools
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from seqmnist.config import Settings
from seqmnist.data.batching import BatchSampler, ContiguousSampler
from seqmnist.data.datasets.plain_text import LineReader
from seqmnist.data.examples import Examples
from seqmnist.data.preprocessing.preprocessor import UNKNOWN_TOKEN_ID, Preprocessor
from seqmnist.data.preprocessing.token_features import TokenChannel
from seqmnist.data.preprocessing.tokenizers import (
    BYTE_TOKENS,
    choose_token_unit,
    join_bytes,
    split_bytes,
)
from seqmnist.data.preprocessing.vocabulary import UNKNOWN_TOKEN, encode_tokens, make_vocabulary
from seqmnist.data.records import Records
from seqmnist.errors import InputError
from seqmnist.model.objectives.base import PerExampleResults, Scores
from seqmnist.model.objectives.confidence_intervals import ConfidenceInterval, compute_mean_interval
from seqmnist.tasks.defaults import choose_epoch_count
from seqmnist.tasks.scoring import Scorer
from seqmnist.tasks.splitting import Splitter
from seqmnist.tasks.targets import TargetEncoder
from seqmnist.tasks.token_task import TokenTask

END_OF_LINE = "<eos>"
_NEWLINE_BYTE = BYTE_TOKENS[ord("\n")]  # `END_OF_LINE` replaces it
_MAX_VALIDATION_SIZE = 500_000  # characters
_SAMPLE_PASSAGE_COUNT = 16
_LONG_LINE_LENGTH = 1000  # characters
_GROUP_SIZE = 200  # tokens
_MIN_DUPLICATE_LINE_LENGTH = 20  # characters; shorter lines recur by chance
_MAX_EXPONENT = 700  # math.exp overflows at about 710


class LanguageModelSplitter(Splitter):
    """The records are the lines of one continuous text."""

    is_ordered = True

    def split_by_position(self, records: Records, provided_splits: set[str]) -> dict[str, Records]:
        """Hold out the last tenth of the text, up to `_MAX_VALIDATION_SIZE` characters."""
        if "val" in provided_splits:
            return {"train": records}
        character_count = sum(map(len, records.items))
        validation_size = min(character_count // 10, _MAX_VALIDATION_SIZE)
        train, val = _split_text(records, character_count - validation_size)
        if not any(map(str.strip, val.items)) or not any(map(str.strip, train.items)):
            raise InputError(f"{records.source} is too short to split. Give --val-data.")
        return {"train": train, "val": val}

    def find_training_overlap(self, train: Records, records: Records) -> np.ndarray:
        """Return one flag for the whole text: whether lines of `train` make up most of it."""
        training_lines = set(train.items)
        duplicate_size = sum(
            len(line)
            for line in records.items
            if len(line) >= _MIN_DUPLICATE_LINE_LENGTH and line in training_lines
        )
        return np.array([2 * duplicate_size > sum(map(len, records.items))])

    def get_group_ids(self, records: Records, examples: Examples) -> np.ndarray:
        """Group consecutive tokens, because neighboring tokens are not independent."""
        return np.arange(examples.target_count) // _GROUP_SIZE

    def limit_training_size(self, train: Records, size: int) -> Records:
        return train.take(np.arange(size))

    def sample_records(self, records: Records, fraction: float) -> Records:
        """Return evenly spaced passages that start and end at line or word boundaries."""
        text = "\n".join(records.items)
        stride = len(text) / _SAMPLE_PASSAGE_COUNT
        phase = self.make_sampling_rng().random()
        passages = []
        for index in range(_SAMPLE_PASSAGE_COUNT):
            offset = (index + phase * (1 - fraction)) * stride
            start = _find_next_boundary(text, int(offset))
            end = _find_next_boundary(text, int(offset + fraction * stride))
            passages.append(text[start:end].removesuffix("\n"))
        lines = "\n".join(filter(None, passages)).split("\n")
        return dataclasses.replace(records, items=lines) if "".join(lines).strip() else records


class NextTokenTargetEncoder(TargetEncoder):
    """The targets are the input tokens, so the records need no labels."""

    def has_targets(self, records: Records) -> bool:
        return True


class PerplexityScorer(Scorer):
    default_primary_metric = "perplexity"

    def compute_scores(
        self,
        records: Records,
        examples: Examples,
        preprocessor: Preprocessor,
        example_results: PerExampleResults,
    ) -> Scores:
        losses = example_results.losses
        loss = float(losses.sum(dtype=float)) / len(losses)
        return {"perplexity": _compute_perplexity(loss), "bits_per_token": loss / math.log(2)}

    def compute_interval(
        self,
        records: Records,
        preprocessor: Preprocessor,
        example_results: PerExampleResults,
        group_ids: np.ndarray,
    ) -> ConfidenceInterval:
        loss_interval = compute_mean_interval(example_results.losses, group_ids)
        return list(map(_compute_perplexity, loss_interval)) if loss_interval else None


class LanguageModelTask(TokenTask):
    reader_class = LineReader
    splitter_class = LanguageModelSplitter
    target_encoder_class = NextTokenTargetEncoder
    scorer_class = PerplexityScorer
    is_single_sequence = True

    def get_default_settings(self, train: Records, overrides: Settings) -> Settings:
        sample = "\n".join(train.items[:2000])[:100_000]
        token_unit: str = self.config.tokens
        if token_unit == "auto":
            token_unit = choose_token_unit(sample.split())
        by_word = token_unit == "words"
        if token_unit == "bytes":
            token_count = sum(len(line.encode(errors="replace")) for line in train.items)
        else:
            token_count = sum(len(line.split()) if by_word else len(line) for line in train.items)
        window = 35 if by_word else 64
        output_width = self.config.dense or self.config.hidden[-1]
        batch_size = 32 if token_count > 100_000 else 8
        word_level_dropout = 0.2 if token_count > 300_000 else 0.4
        window_count = math.ceil(token_count / window)
        return {
            "tokens": token_unit,
            "layers": 1,
            "embedding": output_width if by_word else 64,
            "window": window,
            "tie_embeddings": by_word and overrides.get("embedding", output_width) == output_width,
            "batch_size": batch_size,
            "lr": 6e-3,
            "label_smoothing": 0.0,
            "forget_bias": 0.0,
            "dropout": word_level_dropout if by_word else 0.1,
            "input_dropout": 0.1 if by_word else 0.0,
            "weight_decay": 0.15,
            "warmup": 0.02,
            "vocab_size": 30_000,
            # Words that occur once train the unknown token, unless the text already contains it.
            "min_count": 2 if by_word and UNKNOWN_TOKEN not in sample else 1,
            "epochs": choose_epoch_count(
                3300, window_count, batch_size, min_epochs=1, max_epochs=15
            ),
        }

    def tokenize(self, item: str) -> Sequence[str]:
        if self.config.tokens == "bytes":
            return split_bytes(item)
        return item if self.config.tokens == "characters" else item.split()

    def detokenize(self, prompt: str, tokens: list[str]) -> str:
        """Return the text of `prompt` followed by the generated `tokens`."""
        if self.config.tokens == "bytes":
            byte_tokens = [_NEWLINE_BYTE if token == END_OF_LINE else token for token in tokens]
            return prompt + join_bytes(byte_tokens)
        if self.config.tokens == "characters":
            return prompt + "".join("\n" if token == END_OF_LINE else token for token in tokens)
        text = " ".join([prompt.rstrip(" "), *tokens])
        return re.sub(f" ?{END_OF_LINE} ?", "\n", text).strip(" ")

    def get_channels(self) -> dict[str, TokenChannel]:
        return {"token": TokenChannel()}

    def fit_preprocessor(self, train: Records) -> Preprocessor:
        config = self.config
        counts = Counter(self._iterate_tokens(train.items))
        if config.tokens == "bytes":  # so that no text has an unknown token
            counts.update(set(BYTE_TOKENS) - {_NEWLINE_BYTE})
        vocabulary = make_vocabulary(counts, config.min_count, config.vocab_size)
        if END_OF_LINE not in vocabulary:
            vocabulary = [*vocabulary[: config.vocab_size - 1], END_OF_LINE]
        return dataclasses.replace(
            self.make_reference_preprocessor(train),
            labels=vocabulary,
            typical_length=config.window,
            vocabularies={"token": vocabulary},
        )

    def encode(self, records: Records, preprocessor: Preprocessor) -> Examples:
        """Return one sequence. It starts with `END_OF_LINE`, so that every token is a target."""
        tokens = itertools.chain([END_OF_LINE], self._iterate_tokens(records.items))
        token_ids = encode_tokens(tokens, preprocessor.labels)
        lengths = np.array([len(token_ids) - 1])
        return Examples(token_ids[:-1, None], lengths, token_ids[1:], per_step=True)

    def encode_inputs(self, records: Records, preprocessor: Preprocessor) -> Examples:
        """Return one sequence for each record, which is a prompt to continue."""
        prompts = [
            [token for line in text.split("\n") for token in (END_OF_LINE, *self.tokenize(line))]
            for text in records.items
        ]
        token_ids = encode_tokens(itertools.chain.from_iterable(prompts), preprocessor.labels)
        lengths = np.fromiter(map(len, prompts), np.int64)
        return Examples(token_ids[:, None], lengths, token_ids, per_step=True)

    def make_sampler(self, examples: Examples) -> BatchSampler:
        return ContiguousSampler(examples, self.config)

    def get_data_warnings(self, records: Records, preprocessor: Preprocessor) -> list[str]:
        vocabulary = set(preprocessor.labels)
        unknown_count = sum(
            token not in vocabulary for token in self._iterate_tokens(records.items)
        )
        if not unknown_count:
            return []
        unknown_token = preprocessor.labels[UNKNOWN_TOKEN_ID]
        return [f"{unknown_count:,} tokens outside the vocabulary count as {unknown_token}"]

    def _iterate_tokens(self, lines: Iterable[str]) -> Iterator[str]:
        """Yield each line's tokens, then `END_OF_LINE`. A word-level model skips empty lines."""
        for line in lines:
            tokens = self.tokenize(line)
            if tokens or self.config.tokens in ("characters", "bytes"):
                yield from tokens
                yield END_OF_LINE


def _compute_perplexity(loss: float) -> float:
    return math.exp(min(loss, _MAX_EXPONENT))


def _find_next_boundary(text: str, offset: int) -> int:
    """Return the start of the next line after `offset`; within a long line, of the next word."""
    line_start = text.find("\n", offset, offset + _LONG_LINE_LENGTH) + 1
    word_start = text.find(" ", offset, offset + _LONG_LINE_LENGTH) + 1
    return line_start or word_start or offset


def _split_text(records: Records, offset: int) -> tuple[Records, Records]:
    """Split at the first line end after `offset` characters; within a long line, at a space."""
    lines = records.items
    line_ends = np.cumsum(list(map(len, lines)))
    line_index = min(int(np.searchsorted(line_ends, offset)), len(lines) - 1)
    head = lines[: line_index + 1]
    tail = lines[line_index + 1 :]
    distance_to_line_end = int(line_ends[line_index] - offset)
    if distance_to_line_end > _LONG_LINE_LENGTH or not any(map(str.strip, tail)):
        line = lines[line_index]
        column = len(line) - distance_to_line_end
        column = max(column, line.find(" ", column, column + 50))
        head = [*lines[:line_index], line[:column]]
        tail = [line[column:], *tail]
    return dataclasses.replace(records, items=head), dataclasses.replace(
        records, items=tail, warnings=()
    )
