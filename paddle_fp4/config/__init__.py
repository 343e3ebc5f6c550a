"""What users set: the table of options, and how files, command lines and the environment are read into it."""
