"""anyzero's backend for Huawei Ascend."""
