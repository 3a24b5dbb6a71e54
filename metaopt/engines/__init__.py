"""How inner loops run: task by task, batched or fused, and the choice among them."""
