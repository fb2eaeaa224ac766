"""A step of model.fit with seqmnist.layers.RNN, beside Keras's own layers, on the CPU.

python -m benchmarks.layer
"""

import time

import numpy as np

from benchmarks.common import disable_malloc_trim, print_header, print_row

SHAPES = [(32, 28, 28, 128), (32, 200, 8, 64), (128, 50, 64, 256)]  # B, T, I, H
CELLS = ["LSTM", "GRU"]
BATCH_COUNTS = {128: 60, 64: 40, 256: 6}  # in one epoch, by H


def measure_step_seconds(implementation, name, shape):
    import keras

    from seqmnist.layers import RNN

    B, T, I, H = shape
    batch_count = BATCH_COUNTS[H]
    if implementation == "seqmnist":
        layer = RNN(getattr(keras.layers, f"{name}Cell")(H))
    else:
        layer = getattr(keras.layers, name)(H)
    model = keras.Sequential([keras.Input((T, I)), layer, keras.layers.Dense(10, "softmax")])
    model.compile("adam", "sparse_categorical_crossentropy", jit_compile=implementation == "XLA")
    rng = np.random.default_rng(0)
    x, y = (
        rng.standard_normal((batch_count * B, T, I), np.float32),
        rng.integers(0, 10, batch_count * B),
    )
    # The end of `fit` waits for tf.data in coarse intervals, so each step is timed by itself.
    end_times = []
    timer = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda *_, **__: end_times.append(time.perf_counter())
    )
    model.fit(x, y, batch_size=B, epochs=3, verbose=0, callbacks=[timer])
    return np.median(np.diff(end_times))


def main():
    disable_malloc_trim()
    print_header(
        "Cell", "B, T, I, H", "seqmnist, ms", "Keras, ms", "with XLA, ms", "Faster than Keras"
    )
    for name in CELLS:
        for shape in SHAPES:
            seconds = [
                measure_step_seconds(implementation, name, shape)
                for implementation in ("seqmnist", "Keras", "XLA")
            ]
            times = (f"{1000 * entry:.1f}" for entry in seconds)
            print_row(name, ", ".join(map(str, shape)), *times, f"{seconds[1] / seconds[0]:.1f}x")


if __name__ == "__main__":
    main()
