from spcli.io.tensors.dumps import Saved

__all__ = ["Saved"]
