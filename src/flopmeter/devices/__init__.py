"""Devices and their peaks: the catalogue, the user's own, and those measured here."""
