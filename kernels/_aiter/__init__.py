"""Adapters for ROCm AITER. They map arguments and layouts, and do none of the arithmetic that is judged.

Each loader takes a `Target` and returns a kernel, or raises `Unavailable`.
"""
