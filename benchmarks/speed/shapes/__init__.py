"""Every function at shapes that nobody tuned, as a command with a table of its own."""
