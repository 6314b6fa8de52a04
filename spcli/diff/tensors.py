from spcli.diff.judge import judge_layer, judge_tensors

__all__ = ["judge_layer", "judge_tensors"]
