"""`anyzero launch`: start a job's workers, on this host or on several."""

from anyzero.launch.environment import DEEPSPEED_ENVIRONMENT_NAME

__all__ = ["DEEPSPEED_ENVIRONMENT_NAME"]
