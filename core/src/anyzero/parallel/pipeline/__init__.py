"""Pipeline parallelism: a model cut into stages, and the schedules that run them."""
