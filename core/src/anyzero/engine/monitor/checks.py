"""What can be refused before the model is touched."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module

from anyzero.config import Config
from anyzero.errors import ConfigError


def check(config: Config, rank: int) -> None:
    """Raise if what is switched on could not be written. Only rank 0 writes, so only it looks."""
    if rank != 0:
        return
    for extra, module in ("tensorboard", "torch.utils.tensorboard"), ("wandb", "wandb"):
        if getattr(config, extra).enabled:
            try:
                import_module(module)
            except ImportError as error:
                raise ConfigError(
                    f"{extra}.enabled is true, but the package {extra} cannot be imported "
                    f"({error}). Run `pip install {extra}`, or switch it off."
                ) from error
    for key, monitor in ("tensorboard", config.tensorboard), ("csv_monitor", config.csv_monitor):
        if monitor.enabled:
            with _writing(f"{key}.output_path", monitor.folder):
                monitor.folder.mkdir(parents=True, exist_ok=True)
                tempfile.TemporaryFile(dir=monitor.folder).close()
    if config.flops_profiler.enabled and (file := config.flops_profiler.output_file):
        with _writing("flops_profiler.output_file", file):
            file.parent.mkdir(parents=True, exist_ok=True)
            file.open("a").close()


@contextmanager
def _writing(key: str, path: object) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        raise ConfigError(f"{str(path)!r} cannot be written ({error}). Change {key}.") from error
