"""Live MFU: the meter, its sinks, run files and their roll-ups."""
