"""DeepSpeed's JSON, as typed and validated models. This package is private."""

from anyzero.config.batch import BatchSizes
from anyzero.config.loading import parse_config
from anyzero.config.reader import ConfigSource, read_config
from anyzero.config.schema import Config
from anyzero.config.section import validate

__all__ = ["BatchSizes", "Config", "ConfigSource", "parse_config", "read_config", "validate"]
