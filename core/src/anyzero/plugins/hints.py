"""How to install each known backend. This is the core's only list of vendors' names."""

_EXTRAS = ("cpu",)
_WITHOUT_A_BACKEND_YET = ("cuda", "xpu", "hpu", "npu", "mps", "mlu", "sdaa")


def install_hint(name: str) -> str:
    if name in _EXTRAS:
        return f'Install it from the anyzero checkout: pip install "./core[{name}]".'
    if name in _WITHOUT_A_BACKEND_YET:
        return (
            f"This anyzero checkout has no {name} backend; "
            f"install a plugin that provides one: pip install PATH/TO/anyzero-{name}."
        )
    return (
        "Check the spelling, or install the plugin that provides it. "
        f'Our own install from the checkout: pip install "./core[{",".join(_EXTRAS)}]".'
    )
