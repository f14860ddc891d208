"""The plain data that the other parts hand to each other."""
