"""The update rules of model/optimizer.py on flat tensors.

The number of operations does not depend on the number of weights, and none reads a result back to
the host.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from seqmnist.engines.base import Engine
from seqmnist.engines.flat_parameters import FlatParameters
from seqmnist.model.optimizer import MOMENT_NAMES, apply_update, make_hyperparameters


class TorchOptimizer:
    def __init__(self, engine: Engine, parameters: FlatParameters, dense_names: list[str]) -> None:
        """`dense_names` are the trainable weights, except embeddings with sparse updates."""

        def allocate_parameters() -> FlatParameters:
            return FlatParameters(engine.architecture, parameters.array.new_zeros)

        self._config = engine.config
        self._parameters = parameters
        self.moments = {
            name: allocate_parameters() for name in MOMENT_NAMES[self._config.optimizer]
        }
        gradients = allocate_parameters()
        # Frozen weights and padding keep a learning rate of 0.
        multipliers = allocate_parameters()
        decays = allocate_parameters()
        for name in dense_names:
            multipliers.views[name].fill_(engine.get_learning_rate_multiplier(name))
            decays.views[name].fill_(engine.get_weight_decay(name))
        self._dense_slice = slice(parameters.offsets[dense_names[0]], None)
        self._gradient_views = [gradients.views[name] for name in dense_names]
        self._dense_gradient = gradients.array[self._dense_slice]
        self._multipliers = multipliers.array[self._dense_slice]
        self._decays = decays.array[self._dense_slice]

    @torch.no_grad()
    def apply_gradients(
        self, gradients: Sequence[Tensor], row_indices: Tensor | None, step: int, rate: float
    ) -> Tensor:
        """Clip `gradients` and update the weights. Return the global norm before clipping.

        Args:
            gradients: of each of `dense_names`, and then of the embedding table's `row_indices`.
            row_indices: distinct rows of the embedding table, or None without sparse embeddings.
        """
        config = self._config
        dense_count = len(self._gradient_views)
        torch._foreach_copy_(self._gradient_views, list(gradients[:dense_count]))
        terms = [self._dense_gradient, *gradients[dense_count:]]
        norm: Tensor = torch.stack([term.square().sum() for term in terms]).sum().sqrt()
        scale = config.clip / norm.clamp(min=config.clip) if config.clip else 1.0

        def update_entries(
            attribute: str, index: slice | Tensor, gradient: Tensor, rate: object, decay: object
        ) -> None:
            weights = getattr(self._parameters, attribute)
            moments = {name: getattr(moment, attribute) for name, moment in self.moments.items()}
            weights[index], new_moments = apply_update(
                weights[index],
                gradient * scale,
                {name: moment[index] for name, moment in moments.items()},
                make_hyperparameters(config.beta2, step, rate),
                decay,
                torch.sqrt,
            )
            for name, moment in moments.items():
                moment[index] = new_moments[name]

        update_entries("array", self._dense_slice, terms[0], rate * self._multipliers, self._decays)
        if row_indices is not None:
            update_entries("embedding_table", row_indices, terms[1], rate, config.weight_decay)
        return norm
