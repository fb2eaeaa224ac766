"""Reproducible random numbers for a TensorFlow graph, with no generator state to checkpoint."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

from seqmnist.integrations.tensorflow.tf_import import tf


class StatelessRandom:
    """Derives each seed from the run's seed, training step, call order and time step."""

    def __init__(self, seed: tf.Tensor, training: bool) -> None:
        """`seed` is an int64 pair: the run's seed and the index of the training step."""
        self.training = training
        self._seed = seed
        self._call_counter = itertools.count()
        self._time_step = 0

    @contextlib.contextmanager
    def use_time_step(self, time_step: tf.Tensor) -> Iterator[None]:
        """Make the seeds depend on `time_step`, for a loop body that is traced only once."""
        self._time_step = time_step
        try:
            yield
        finally:
            self._time_step = 0

    def make_seed(self) -> tf.Tensor:
        """Return an int64 pair that differs for each call."""
        offsets = tf.cast(tf.stack([next(self._call_counter), self._time_step]), tf.int64)
        return self._seed + offsets * 2**32

    def sample_uniform(self, shape: Any) -> tf.Tensor:
        return tf.random.stateless_uniform(shape, self.make_seed(), alg="philox")

    def apply_dropout(self, values: tf.Tensor, rate: float) -> tf.Tensor:
        if not self.training or not rate:
            return values
        keep_mask = self.sample_uniform(tf.shape(values)) >= rate
        return values * (tf.cast(keep_mask, tf.float32) / (1 - rate))
