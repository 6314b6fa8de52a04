"""Where and why two runs differ."""
