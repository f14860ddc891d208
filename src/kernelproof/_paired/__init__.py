"""The model-quality gate: two of lm-eval's sample logs, compared document by document."""
