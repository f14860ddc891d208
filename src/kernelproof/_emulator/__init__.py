"""Runs gfx942 and gfx950 machine code in NumPy. It imports nothing from the rest of kernelproof.

`code_object` reads a binary, `decoding` turns its bytes into text, and `instructions` turns each line into a
function on `Waves`. `dispatch.run` starts the waves, and `scheduler` decides which of them runs next.
"""
