"""The command line: reading the user's files, progress bars and printing."""
