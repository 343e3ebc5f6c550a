"""What the keys do to a Trainer, once for all the libraries. `prepare` puts the parts together."""
