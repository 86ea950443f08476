"""Helpers under DeepSpeed's names."""

from anyzero.zero.access import safe_get_full_fp32_param

__all__ = ["safe_get_full_fp32_param"]
