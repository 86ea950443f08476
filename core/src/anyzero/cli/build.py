"""`anyzero build`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated

import typer

from anyzero.cli.terminal import errors_as_messages, show
from anyzero.errors import BuildError

if TYPE_CHECKING:
    from anyzero.hal.ops import CMakeBuild


def build(
    backend: Annotated[
        str | None,
        typer.Argument(help="An installed backend. By default, every one that has a device."),
    ] = None,
) -> None:
    """Compile an installed backend's kernels, once a toolchain is there."""
    with errors_as_messages():
        names = _backends_with_a_device() if backend is None else [backend.strip().lower()]
    failed = False
    for name in names:
        try:
            with errors_as_messages():
                _build(name)
        except typer.Exit:  # one backend's missing toolchain need not hold up the others
            failed = True
    if failed:
        raise typer.Exit(1)


def _backends_with_a_device() -> list[str]:
    from anyzero.hal.plugins.discovery import installed_plugins
    from anyzero.hal.plugins.hints import install_hint
    from anyzero.hal.plugins.interface import HOST_BACKEND

    plugins = installed_plugins().values()
    for plugin in plugins:
        if not plugin.devices:
            _say(plugin.name, f"left out ({plugin.status}: {plugin.reason})")
    if names := [plugin.name for plugin in plugins if plugin.devices]:
        return names
    raise BuildError(
        "No installed backend has a device. Name the one to build, or use the CPU backend. "
        + install_hint(HOST_BACKEND)
    )


def _build(name: str) -> None:
    project = _project_of(name)
    if project is None:
        _say(name, "it has no kernels to compile")
        return
    for file in project.build(progress=lambda step: _say(name, step)):
        _say(name, f"Installed {file}")


def _project_of(name: str) -> CMakeBuild | None:
    from anyzero.hal.plugins.failures import explain_error
    from anyzero.hal.plugins.selection import accelerator_of, named_backend

    # Kernels are often built where there is no device: on a login node, or into an image.
    backend = named_backend(name, asker="The build asks for", needs_device=False)
    try:
        project: CMakeBuild | None = accelerator_of(backend).build_extension()
    except (Exception, SystemExit) as error:
        raise BuildError(
            f"The {name} backend could not be opened: {explain_error(error)}\n"
            "`anyzero report` says more."
        ) from None
    return project


def _say(name: str, text: str) -> None:
    show(f"{name}: {text}")
