"""Tiles along space, for volumes that convolutions read: images, video, sound and grids.

A *slab* is a run of rows along one axis of space. It is made from a longer run of what it reads, whose extra
rows are its *halo*. Most volumes are then never stored, and each loop makes them again from those that are:

    for rows in slabs:                                   # in a scan
        h = relu(conv(x[rows.start - 2 : rows.stop + 2]))
        y[rows] = conv(h)

`_space.py` follows the axis, `_schedule.py` picks what is stored and what each loop gives, `_sweep.py` works
out a loop's halos, and `_run.py` runs each node on its rows, as for a slice of the batch.

Held whole, beside what docs/exactness.md lists, are the operands and results of `.at[].set` along that axis,
of a callback, a loop, a branch and a custom kernel. So are a value that is compared with its own maximum over
space, and a body with a tie that leaves it. A body is cut by itself, and a sharded axis is never cut.
"""

from autofit.rewrite.tiles.slabs._step import SlabOption, has_volumes, in_slabs, slab_options
