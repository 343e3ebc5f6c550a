"""What the FP4 keys do to the Trainer of any library. `prepare` puts the parts together."""
