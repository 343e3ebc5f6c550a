"""Other projects' names and gaps, kept out of the core."""
