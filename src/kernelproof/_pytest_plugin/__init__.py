"""The parts of the pytest plugin. Only `gate` and `options` are imported where it is not asked for."""
