"""Costs, rows and errors: the vocabulary that every other package shares."""
