from spcli.inputs.sweeps import RecentSweeps as RecentSweeps
