"""From contracts to cases, and from cases to results."""
