"""Other counters' call shapes, each a view of a report: change the import, and nothing else."""
