"""One module for each command. Nothing outside this package prints."""
