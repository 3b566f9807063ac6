"""Turns tables into text. Nothing here computes a cost."""
