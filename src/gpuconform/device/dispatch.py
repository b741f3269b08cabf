"""The base of the modes that intercept torch's operators."""

from contextlib import AbstractContextManager

from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes


class DispatchMode(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Telling Dynamo to skip this mode would import Dynamo, which takes seconds."""
        return False

    @staticmethod
    def suspended() -> AbstractContextManager[object]:
        return _disable_current_modes()
