"""`anyzero launch`: start a job's workers, on this host or on several. This package is private."""

from anyzero.tools.launch.files import DEEPSPEED_ENVIRONMENT_NAME

__all__ = ["DEEPSPEED_ENVIRONMENT_NAME"]
