"""Showing text that somebody else wrote."""


def printable(text: object) -> str:
    """The text with control characters spelled out, so that a terminal obeys none of them."""
    return "".join(
        character if character.isprintable() or character in "\n\t" else ascii(character)[1:-1]
        for character in str(text)
    )


def brief(value: object, longest: int = 200) -> str:
    """Its `repr`, without the middle if that is long, so that an error stays short."""
    text = repr(value)
    return text if len(text) <= longest else f"{text[: longest // 2]}...{text[-longest // 2 :]}"
