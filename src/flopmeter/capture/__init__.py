"""Turns the execution of a PyTorch program into rows."""
