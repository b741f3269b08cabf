"""The softmax, and the loss that is made from it."""

from torch import Tensor
from torch.nn import functional

from gpuconform.operators.declared.operands import Index, Operand
from gpuconform.operators.decorators import operator

IGNORED = -100


@operator(x=Operand("rows width", masked=True))
def softmax(x: Tensor) -> Tensor:
    """The arithmetic is in fp32, and the gradient may be taken from the rounded output."""
    return x.softmax(-1)


@operator(
    logits=Operand("rows vocabulary", masked=True),
    labels=Index("rows", into="vocabulary", ignore=IGNORED),
    reduction=["mean", "none", "sum"],
)
def cross_entropy(logits: Tensor, labels: Tensor, reduction: str) -> Tensor:
    """The mean is over the rows whose label is not −100."""
    return functional.cross_entropy(logits.float(), labels, reduction=reduction).to(logits.dtype)
