"""Any task's LSTM model in PyTorch, with seqmnist's initial weights and batches."""

import numpy as np
import torch
from torch import nn
from torch.nn.utils import rnn

from seqmnist.training.schedules import compute_learning_rate


class Model(nn.Module):
    def __init__(self, plan, sparse):
        super().__init__()
        architecture = plan.architecture
        config = plan.config
        self.per_step = architecture.per_step
        self.dropout = config.dropout
        self.input_dropout = config.input_dropout
        self.embeddings = nn.ModuleList(
            nn.Embedding(*shape, sparse=sparse) for shape in architecture.embedding_shapes.values()
        )
        self.lstm = nn.LSTM(
            architecture.cell_steps[0].inputs,
            config.hidden[0],
            config.layers,
            batch_first=True,
            dropout=config.dropout if config.layers > 1 else 0.0,
            bidirectional=config.bidirectional,
        )
        self.readout = nn.Linear(architecture.head.inputs, architecture.objective.output_width)
        if architecture.has_tied_embeddings:
            self.readout.weight = self.embeddings[0].weight
        self._load_weights(architecture, plan.initialize_weights())

    @torch.no_grad()
    def _load_weights(self, architecture, weights):
        for embedding, name in zip(self.embeddings, architecture.embedding_shapes, strict=True):
            embedding.weight.copy_(torch.from_numpy(weights[f"embedding/{name}"]))
        if not architecture.has_tied_embeddings:
            self.readout.weight.copy_(torch.from_numpy(weights["readout/kernel"].T))
        for direction in architecture.directions:
            kernel = weights[f"{direction.name}/kernel"]
            bias = weights[f"{direction.name}/bias"]
            input_kernel, recurrent_kernel = np.hsplit(kernel.T, [direction.step.inputs])
            arrays = {
                "weight_ih": input_kernel,
                "weight_hh": recurrent_kernel,
                "bias_ih": bias,
                "bias_hh": np.zeros_like(bias),
            }
            suffix = "_reverse" if direction.is_backward else ""
            for name, array in arrays.items():
                parameter = getattr(self.lstm, f"{name}_l{direction.layer_index}{suffix}")
                parameter.copy_(torch.from_numpy(array))

    def forward(self, x, lengths, state=None):
        """Return the logits, one row per sequence or per unpadded step, and the detached state."""
        if self.embeddings:
            features = [embedding(x[..., index]) for index, embedding in enumerate(self.embeddings)]
            x = torch.cat(features, dim=2)
        x = nn.functional.dropout(x, self.input_dropout, self.training)
        is_padded = bool(lengths.min() < x.shape[1])
        if is_padded:
            x = rnn.pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
        x, state = self.lstm(x, state)
        if not self.per_step:
            direction_count = 2 if self.lstm.bidirectional else 1
            x = torch.cat(list(state[0][-direction_count:]), dim=1)
        elif is_padded:
            x, _ = rnn.pad_packed_sequence(x, batch_first=True)
            x = x[torch.arange(x.shape[1]) < lengths[:, None]]
        x = nn.functional.dropout(x.flatten(0, -2), self.dropout, self.training)
        return self.readout(x), tuple(tensor.detach() for tensor in state)


def train_model(plan, sparse=False):
    """Train and return the Model for `plan`. With `sparse`, embeddings use SparseAdam."""
    config = plan.config
    torch.set_num_threads(config.threads)
    torch.set_flush_denormal(True)
    model = Model(plan, sparse)
    dense_parameters = [
        parameter
        for name, parameter in model.named_parameters()
        if not (sparse and name.startswith("embeddings"))
    ]
    betas = (0.9, config.beta2)
    optimizers = [
        torch.optim.AdamW(
            dense_parameters, betas=betas, weight_decay=config.weight_decay, fused=True
        )
    ]
    if sparse:
        optimizers.append(torch.optim.SparseAdam(list(model.embeddings.parameters()), betas=betas))
    batches = plan.task.make_sampler(plan.splits["train"].examples)
    step_count = config.get_total_steps(batches.steps_per_epoch)
    state = None
    for step in range(step_count):
        batch = plan.task.preprocess_batch(batches[step], plan.preprocessor, step)
        if not batches.carries_state(step):
            state = None
        logits, state = model(
            torch.from_numpy(batch.inputs), torch.from_numpy(batch.lengths), state
        )
        targets = torch.from_numpy(batch.targets).long()
        loss = nn.functional.cross_entropy(logits, targets, label_smoothing=config.label_smoothing)
        model.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(dense_parameters, config.clip, foreach=True)
        rate = compute_learning_rate(config, step, step_count, batches.steps_per_epoch)
        for optimizer in optimizers:
            optimizer.param_groups[0]["lr"] = rate
            optimizer.step()
    return model


@torch.inference_mode()
def compute_image_accuracy(model, plan, split):
    examples = plan.splits[split].examples
    correct_count = 0
    model.eval()
    for indices in np.array_split(np.arange(len(examples)), 40):
        batch = plan.task.preprocess_batch(examples.make_batch(indices), plan.preprocessor, None)
        logits, _ = model(torch.from_numpy(batch.inputs), torch.from_numpy(batch.lengths))
        correct_count += (logits.argmax(1).numpy() == batch.targets).sum()
    return correct_count / len(examples)
