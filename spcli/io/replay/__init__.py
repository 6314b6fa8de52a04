"""Writing a bag that Foxglove and RViz can replay."""
