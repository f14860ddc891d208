"""The tape: an operation as a list of steps, from which its value and its envelope follow."""
