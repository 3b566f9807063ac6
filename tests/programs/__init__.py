"""Small models and programs that several tests share."""
