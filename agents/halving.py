"""Search on cheap previews, after successive halving (Karnin et al. 2013): only survivors get a full decode."""

import math
from typing import Annotated

from pydantic import Field, PositiveInt

from soto_agents.beam import Beam, Step
from soto_env.protocols import Quality
from soto_env.search import Simulator

PREVIEW_DIVISOR = 5


class Halving(Beam):
    """Beam search that scores its prefixes by unguided previews, and narrows to a few finalists at full quality.

    Attributes:
        preview_steps: The flow steps of a preview, by default a fifth of a full decode's.
        taper: The candidates of the last previewed step, as a share of the first's.
        finalists: The candidates of the last step, as a share of the first's.
    """

    name = "halving"

    preview_steps: PositiveInt | None = None
    taper: Annotated[float, Field(gt=0, le=1)] = 0.5
    finalists: Annotated[float, Field(gt=0, le=1)] = 0.25

    def _steps(self, simulator: Simulator, extra: int) -> list[Step]:
        preview = Quality(self.preview_steps or math.ceil(simulator.quality.steps / PREVIEW_DIVISOR), 1.0, False)
        count, children = len(simulator.schedule), self._children(simulator)
        first = 1 + extra / count
        steps, pool = [], 1
        for index in range(count - 1):
            wanted = math.ceil(first * self.taper ** (index / max(count - 2, 1)))
            beams = min(self._width(wanted, children), pool)
            pool = min(wanted, beams * children)
            steps.append(Step(beams, pool, pool > 1, 0, preview))
        # Each survivor gets one child before any gets two, since previews rank them only roughly.
        wanted = math.ceil(first * self.finalists)
        beams = min(wanted, pool)
        return [*steps, Step(beams, min(wanted, beams * children), True, 0)]
