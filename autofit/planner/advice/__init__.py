"""What a refusal tells the user: why nothing fits, what holds the memory, and what would fit.

A remedy is the same search under other settings. `_changes.py` makes each change, as a `WhatIf`, and
`_judge.py` plans with it. `_remedies.py` keeps those that fit, and `_message.py` puts it all in words.
"""

from autofit.planner.advice._caller import KEYWORDS, Caller, Smaller
from autofit.planner.advice._donation import faster_by_donation
from autofit.planner.advice._message import advised
