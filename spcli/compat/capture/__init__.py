"""Recording a live torch model: its tensors, and a draft of its config."""
