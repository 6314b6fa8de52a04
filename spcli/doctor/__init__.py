"""What is built and present on this machine, and the self-test of each device."""
