"""What the backend tells `anyzero report`."""

from anyzero.tools.conformance.check import Checks
from anyzero.tools.conformance.expectations import expect
from anyzero.tools.conformance.subject import Subject

checks = Checks("report")


@checks.add("facts", "device_model facts")
def facts(subject: Subject) -> str:
    model = subject.accelerator.device_model(0)
    expect("device_model", isinstance(model, str) and model, f"returned {model!r}, and not a name")
    known = subject.accelerator.facts()
    expect("facts", isinstance(known, dict), f"returned a {type(known).__name__}, and not a dict")
    for key, value in known.items():
        is_text = isinstance(key, str) and isinstance(value, str) and value
        expect("facts", is_text, f"has {value!r} for {key!r}; keys and values must be text")
    return model
