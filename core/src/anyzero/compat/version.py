"""The release of DeepSpeed that anyzero answers for, as `deepspeed.git_version_info` gives it."""

version = "0.20.3+anyzero"
git_hash = git_branch = "unknown"

# "0.0" is DeepSpeed's way to say that no op was built against a particular torch.
torch_info = dict.fromkeys(["version", "cuda_version", "nccl_version", "hip_version"], "0.0")
