"""Read the files that hold one entry on each line."""

from pathlib import Path

from anyzero.errors import LaunchError


def meaningful_lines(path: Path, max_megabytes: int) -> list[tuple[str, str]]:
    """The place and the text of each line that is neither blank nor a comment."""
    with path.open("rb") as file:
        content = file.read((max_megabytes << 20) + 1)
    if len(content) > max_megabytes << 20:
        raise LaunchError(f"{path} is over {max_megabytes} MB. Check that it is the right file.")
    try:
        lines = [line.decode("utf-8-sig").strip() for line in content.splitlines()]
    except UnicodeDecodeError:
        raise LaunchError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    return [
        (f"{path}, line {number}", line)
        for number, line in enumerate(lines, 1)
        if line and not line.startswith("#")
    ]
