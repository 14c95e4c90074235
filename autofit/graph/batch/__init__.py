"""Following an axis through a whole graph, and telling which axis is the batch."""

from autofit.graph.batch._labels import Follower, Labels, Seed, across, is_transparent, masked, on_device
from autofit.graph.batch._likely import batch_values, likely_batches
