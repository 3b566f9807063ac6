"""Runs on the meta device: what a program does there when it asks for a value, or for attention."""
