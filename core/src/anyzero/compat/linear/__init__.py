"""DeepSpeed's `linear`: layers with LoRA adapters, on a base that is quantised or sharded."""
