"""Other projects' interfaces on top of this package's ops, and the class names in stored pickles."""
