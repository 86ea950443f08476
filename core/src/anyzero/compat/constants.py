"""The constants that scripts import from DeepSpeed. Those of the schedules are in `tuning`."""

# The variables in which a launcher gives a host's rank, and the number of hosts.
CROSS_RANK = "CROSS_RANK"
CROSS_SIZE = "CROSS_SIZE"

ADAGRAD_OPTIMIZER = "adagrad"
ADAM_OPTIMIZER = "adam"
ADAMW_OPTIMIZER = "adamw"
LAMB_OPTIMIZER = "lamb"
LION_OPTIMIZER = "lion"
MUON_OPTIMIZER = "muon"

GRADIENT_CLIPPING_DEFAULT = 1.0
MIN_SWAPPABLE_BYTES = 1024  # DeepSpeed's floor. Here a tensor of any size can be offloaded.

partitioned_param_data_shape = [0]
