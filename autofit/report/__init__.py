"""Results as text, JSON, HTML and a tuned config. Internal but for `Report`."""

from autofit.report._report import Report
from autofit.report._summary import in_shardings, summarise
from autofit.report._text import printable, table
from autofit.report._tuned_config import tuned_config
