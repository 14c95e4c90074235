"""The models, hand-written baselines and measurements behind the benchmark and the on-device check."""
