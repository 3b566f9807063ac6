"""Language models from their configs: what the architecture needs for training and serving."""
