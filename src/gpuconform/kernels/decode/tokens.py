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

    def ahead(self, count: int) -> torch.Tensor:
        """The next `count` positions of each sequence."""
        return self.positions[:, None] + torch.arange(count, device=self.positions.device)


def embed(sequences: Sequences, count: int, of_token: torch.Tensor, of_position: torch.Tensor | None) -> torch.Tensor:
    """[batch * count, hidden], for the next `count` tokens of each sequence."""
    return (embed_on_cuda if of_token.is_cuda else embed_on_cpu)(sequences, count, of_token, of_position)


def embed_on_cuda(
    sequences: Sequences, count: int, of_token: torch.Tensor, of_position: torch.Tensor | None
) -> torch.Tensor:
    y = of_token.new_empty(sequences.batch * count, of_token.shape[1])
    tensors = (sequences.tokens, sequences.positions, of_token, of_position, y)
    source("tokens").launch("embed", len(y), 512, *tensors, count, sequences.capacity, y.shape[1], overlap=True)
    return y


def embed_on_cpu(
    sequences: Sequences, count: int, of_token: torch.Tensor, of_position: torch.Tensor | None
) -> torch.Tensor:
    positions = sequences.ahead(count)
    y = of_token[sequences.tokens.gather(1, positions)]
    return (y if of_position is None else y + of_position[positions]).flatten(0, 1)


def pick(sequences: Sequences, logits: torch.Tensor) -> None:
    """Move each sequence that has room on by one position, and put the first of its likeliest tokens there."""
    (pick_on_cuda if logits.is_cuda else pick_on_cpu)(sequences, logits)


def pick_on_cuda(sequences: Sequences, logits: torch.Tensor) -> None:
    arguments = (logits, sequences.tokens, sequences.positions, logits.shape[1], logits.stride(0), sequences.capacity)
    source("tokens").launch("pick", sequences.batch, 1024, *arguments, overlap=True)


def pick_on_cpu(sequences: Sequences, logits: torch.Tensor) -> None:
    has_room = sequences.positions + 1 < sequences.capacity
    sequences.positions[has_room] += 1
    sequences.tokens[has_room, sequences.positions[has_room]] = logits.argmax(1)[has_room]
