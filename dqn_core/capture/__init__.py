"""Recording a function of tensors, to run it again faster. What is computed stays the same, up to rounding."""
