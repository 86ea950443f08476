"""DeepSpeed's classes for pipeline parallelism."""
