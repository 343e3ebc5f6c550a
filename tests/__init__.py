"""A regular package, so that an installed one of the same name can't hide it."""
