"""The decoder's optimizations. This module imports no torch, so that the command line can name them."""

from dataclasses import dataclass, fields


@dataclass(frozen=True)
class Switches:
    """Which optimizations are on. docs/reference/workloads/decoding.md says what runs when each is off."""

    combined: bool = True
    graph: bool = True
    direct_cache: bool = True
    fused_attention: bool = True

    @classmethod
    def without(cls, *names: str) -> "Switches":
        return cls(**{name.replace("-", "_"): False for name in names})

    @property
    def off(self) -> tuple[str, ...]:
        return tuple(name for name in SWITCHES if not getattr(self, name.replace("-", "_")))

    @property
    def id(self) -> str:
        return "off=" + ("all" if self.off == SWITCHES else "+".join(self.off) or "none")


SWITCHES = tuple(field.name.replace("_", "-") for field in fields(Switches))
ALL_ON = Switches()
