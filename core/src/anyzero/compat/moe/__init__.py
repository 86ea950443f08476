"""DeepSpeed's layer for a mixture of experts, and its helpers."""
