"""Make the ranks of one machine share memory only as they would on several."""

import torch.distributed as dist

from anyzero_cpu import rendezvous


def pretend_hosts_have(ranks):
    rendezvous.host_identity = lambda: dist.get_rank() // ranks
