"""Comparing what a kernel gave with what it should give. Thresholds come from contracts alone."""
