"""Showing text that somebody else wrote."""


def printable(text: object) -> str:
    """The text with control characters spelled out, so that a terminal obeys none of them."""
    return "".join(
        character if character.isprintable() or character in "\n\t" else ascii(character)[1:-1]
        for character in str(text)
    )
