"""DeepSpeed's `runtime.data_pipeline`."""
