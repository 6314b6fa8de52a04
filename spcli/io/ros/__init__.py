"""ROS bags: their clouds and poses, and writing one to replay."""
