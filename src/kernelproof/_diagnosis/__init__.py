"""Finding the cause of a failed case. This works on tapes and operands, and knows no operation by name."""
