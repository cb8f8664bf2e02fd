"""The time that a call may take, and the parts of it that its stages get."""

import dataclasses
import math
import time
from typing import Self


@dataclasses.dataclass(frozen=True)
class Budget:
    """Times are in seconds, on the clock of `time.monotonic`."""

    seconds: float = math.inf
    began: float = dataclasses.field(default_factory=lambda: time.monotonic())

    @property
    def spent(self) -> float:
        return time.monotonic() - self.began

    @property
    def left(self) -> float:
        return self.seconds - self.spent

    def of_minutes(self, minutes: float) -> Self:
        """Returns a budget of that length, which began when this one did."""
        return dataclasses.replace(self, seconds=60 * minutes)

    def reserving(self, seconds: float) -> Self:
        """Returns a budget that ends `seconds` sooner."""
        return dataclasses.replace(self, seconds=self.seconds - seconds)
