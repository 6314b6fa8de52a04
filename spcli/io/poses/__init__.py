"""Where a sensor was at each sweep: from a file of poses, or from a bag's own messages."""
