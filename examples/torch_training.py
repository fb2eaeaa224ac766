"""An ordinary PyTorch training script with a custom cell. It learns the adding problem."""

import torch

from seqmnist.cells import Cell, chrono, concat, orthogonal, sigmoid, tanh
from seqmnist.torch import RNN

SEQUENCE_LENGTH = 20


class Gated(Cell):
    def weights(self, I, H, T):
        return {"gate": orthogonal(I, H), "bias": chrono(H, T, [-1]), "new": orthogonal(I, H)}

    def step(self, w, x, h):
        f = sigmoid(concat(x, h) @ w.gate + w.bias)
        return (1 - f) * h + f * tanh(concat(x, f * h) @ w.new)


class Regressor(torch.nn.Module):
    def __init__(self, hidden_size=32):
        super().__init__()
        self.rnn = RNN(Gated, 2, hidden_size, batch_first=True, sequence_length=SEQUENCE_LENGTH)
        self.head = torch.nn.Linear(hidden_size, 1)

    def forward(self, x):  # [B, T, 2]
        output, _ = self.rnn(x)  # [B, T, H]
        return self.head(output[:, -1]).squeeze(1)


def make_batch(batch_size):
    """Return sequences of (number, marker), and the sum of the two marked numbers of each."""
    numbers = torch.rand(batch_size, SEQUENCE_LENGTH)
    marked_steps = torch.ones_like(numbers).multinomial(2)
    markers = torch.zeros_like(numbers).scatter(1, marked_steps, 1)
    return torch.stack([numbers, markers], 2), (numbers * markers).sum(1)


def main():
    """Train the model, and return its mean squared error on new sequences."""
    torch.manual_seed(0)
    model = Regressor()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    for _ in range(300):
        x, target = make_batch(32)
        loss = torch.nn.functional.mse_loss(model(x), target)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    model.eval()
    x, target = make_batch(1000)
    with torch.no_grad():
        return torch.nn.functional.mse_loss(model(x), target).item()


if __name__ == "__main__":
    print(f"test mean squared error: {main():.4f}")
