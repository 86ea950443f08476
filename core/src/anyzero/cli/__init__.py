"""The `anyzero` command. Commands import what is heavy inside their functions."""

from anyzero.cli import (
    as_deepspeed,
    bench,
    build,
    checkpoint,
    config,
    conformance,
    export,
    launch,
    new_backend,
    plan,
    report,
    tune,
)
from anyzero.cli.terminal import new_app

app = new_app("anyzero")


@app.callback()
def _anyzero() -> None:
    """ZeRO training for unmodified PyTorch models, on any vendor's hardware."""


app.command(context_settings=launch.CONTEXT_SETTINGS)(launch.launch)
app.command(context_settings=as_deepspeed.CONTEXT_SETTINGS)(as_deepspeed.as_deepspeed)
app.add_typer(config.app)
app.command()(plan.plan)
app.command(context_settings=tune.CONTEXT_SETTINGS)(tune.tune)
app.command()(bench.bench)
app.add_typer(checkpoint.app)
app.command()(export.export)
app.command()(report.report)
app.command()(conformance.conformance)
app.command()(build.build)
app.command()(new_backend.new_backend)
