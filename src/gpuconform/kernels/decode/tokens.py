"""The two ends of a step: embedding tokens, and picking the next ones."""

from dataclasses import dataclass

import torch

from gpuconform.kernels.decode.sources import source


@dataclass(frozen=True)
class Sequences:
    """`tokens` is [batch, capacity]. `positions` [batch] points at the first token that the model has not seen."""

    tokens: torch.Tensor
    positions: torch.Tensor

    @property
    def batch(self) -> int:
        return len(self.tokens)

    @property
    def capacity(self) -> int:
        return self.tokens.shape[1]

    def next_positions(self, count: int) -> torch.Tensor:
        """Returns the next `count` positions of each sequence."""
        return self.positions[:, None] + torch.arange(count, device=self.positions.device)


def embed(
    sequences: Sequences, count: int, token_table: torch.Tensor, position_table: torch.Tensor | None
) -> torch.Tensor:
    """Returns the embeddings [batch * count, hidden] of the next `count` tokens of each sequence."""
    return (embed_on_cuda if token_table.is_cuda else embed_on_cpu)(sequences, count, token_table, position_table)


def embed_on_cuda(
    sequences: Sequences, count: int, token_table: torch.Tensor, position_table: torch.Tensor | None
) -> torch.Tensor:
    y = token_table.new_empty(sequences.batch * count, token_table.shape[1])
    tensors = (sequences.tokens, sequences.positions, token_table, position_table, y)
    source("tokens").launch("embed", len(y), 512, *tensors, count, sequences.capacity, y.shape[1], overlap=True)
    return y


def embed_on_cpu(
    sequences: Sequences, count: int, token_table: torch.Tensor, position_table: torch.Tensor | None
) -> torch.Tensor:
    positions = sequences.next_positions(count)
    y = token_table[sequences.tokens.gather(1, positions)]
    return (y if position_table is None else y + position_table[positions]).flatten(0, 1)


def pick(sequences: Sequences, logits: torch.Tensor) -> None:
    """Advances each sequence that has room by one position, and puts the first of its likeliest tokens there."""
    (pick_on_cuda if logits.is_cuda else pick_on_cpu)(sequences, logits)


def pick_on_cuda(sequences: Sequences, logits: torch.Tensor) -> None:
    arguments = (logits, sequences.tokens, sequences.positions, logits.shape[1], logits.stride(0), sequences.capacity)
    source("tokens").launch("pick", sequences.batch, 1024, *arguments, overlap=True)


def pick_on_cpu(sequences: Sequences, logits: torch.Tensor) -> None:
    has_room = sequences.positions + 1 < sequences.capacity
    sequences.positions[has_room] += 1
    sequences.tokens[has_room, sequences.positions[has_room]] = logits.argmax(1)[has_room]
