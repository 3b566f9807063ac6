"""The verbs: count, record and derive."""
