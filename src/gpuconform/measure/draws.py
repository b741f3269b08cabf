"""Random operands for a timing, in which only their distribution matters."""

from collections.abc import Sequence

import torch

from gpuconform.numerics.draws import RandomSource


class TimingDraws(RandomSource):
    """Draws normal values and bytes on the device, since the host would take longer than the timing.

    All else is drawn on the host, and then goes to the device, or to `others_on`.
    """

    def __init__(self, label: object, device: torch.device, others_on: torch.device | None = None) -> None:
        super().__init__(0, label, others_on or device)
        self._on_device = torch.Generator(device).manual_seed(0)

    def normal(self, shape: Sequence[int], dtype: torch.dtype, deviation: float = 1.0) -> torch.Tensor:
        values = torch.empty(shape, device=self._on_device.device)
        return values.normal_(0, deviation, generator=self._on_device).to(dtype)

    def integers(self, shape: Sequence[int], dtype: torch.dtype, low: int, high: int) -> torch.Tensor:
        if dtype != torch.uint8:
            return super().integers(shape, dtype, low, high)
        values = torch.empty(shape, dtype=dtype, device=self._on_device.device)
        return values.random_(low, high + 1, generator=self._on_device)

    def codes(self, shape: Sequence[int], bits: int) -> torch.Tensor:
        return self.integers(shape, torch.uint8, 0, (1 << bits) - 1).to(self._device)
