"""The command line. Nothing outside this package prints or spells a flag."""
