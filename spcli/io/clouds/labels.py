from spcli.io.clouds.raw import read_labels, scan_beside

__all__ = ["read_labels", "scan_beside"]
