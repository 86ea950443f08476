"""`anyzero bench`: measure a cluster's devices, collectives and disks. This package is private."""
