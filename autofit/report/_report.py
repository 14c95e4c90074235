"""The public `Report`: the findings, and the ways to show them."""

import dataclasses
from typing import Any

from autofit.report import _html, _text
from autofit.report._findings import Findings


@dataclasses.dataclass(frozen=True, repr=False)
class Report(Findings):
    """What was chosen for one step. Sizes are bytes per device, and cover this step only.

    Attributes:
      plan: The chosen plan.
      peak_bytes: Its memory, by the target's compiler.
      budget_bytes: What it had to fit in.
      host_bytes: The host memory that each process pins, by the compiler. `host_budget_bytes` is its limit.
      compiles: How many compiles that took. Figures from the cache take none.
      batch_size: The batch size, if this comes from `search`.
      maximized: From `search(maximize=...)`, the size that was found, as in `{"length": 131072}`.
      flops: The plan's FLOPs, counted on the graph. `untouched_flops` are the original step's.
      seconds: The estimated time of one step. `slowdown` is that over the untouched step's.
      probes: Each candidate that the compiler was asked about, in order.
      frontier: From `search`, the largest batch for each way to train. Empty if another size was
        maximised.
    """

    @property
    def in_shardings(self) -> tuple[Any, ...]:
        """Where the plan wants each argument, as a tuple of pytrees like the positional arguments.

        Give it to `autofit.init` as `out_shardings`, or to a checkpoint's restore, and the state is made in
        place. For a target that is not attached, these are the shardings of the dry run.
        """
        return self._in_shardings()

    def explain(self) -> str:
        """Where the memory goes, before and after the plan."""
        return _text.explanation(self, self._explain())

    def to_html(self) -> str:
        """The report and its explanation as one self-contained page."""
        return _html.page(self, self._explain())

    def __repr__(self) -> str:
        return _text.summary(self)

    def _repr_html_(self) -> str:
        return _html.fragment(self, self._explain())
