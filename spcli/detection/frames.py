from spcli.detection.detector import in_cloud_frame as in_cloud_frame
