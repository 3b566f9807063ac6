"""What users get back, and the files that it is saved in."""
