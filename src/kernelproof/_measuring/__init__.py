"""Measuring the device at hand: how it sums, and how fast kernels run on it."""
