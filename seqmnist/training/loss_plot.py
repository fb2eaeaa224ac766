"""A small plot of a run's losses, for notebooks. `compare --plot` draws the full figure."""

import base64
import io

from seqmnist.storage.run import MetricsRow


def render_loss_plot(history: list[MetricsRow]) -> str:
    """Return an HTML <img> element with an embedded PNG, or "" for fewer than two rows."""
    if len(history) < 2:
        return ""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(4.8, 2.4), dpi=150, layout="constrained")
    axes = figure.subplots()
    epochs = [row["epoch"] for row in history]
    for column, label in (("train_loss", "training"), ("val_loss", "validation")):
        axes.plot(epochs, [row[column] for row in history], label=label)
    axes.set(xlabel="epoch", ylabel="loss")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png")
    data_url = "data:image/png;base64," + base64.b64encode(buffer.getvalue()).decode()
    return f'<img src="{data_url}" width="480" alt="Training and validation loss by epoch">'
