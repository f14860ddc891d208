"""What a failed case shows of its cause. It knows tapes, axes and operands, and no operation by name."""
