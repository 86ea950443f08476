import json
from pathlib import Path

from anyzero.config.documents import documents

DOCS = Path(__file__).parents[2] / "docs"


def test_the_generated_documents_are_current():
    stale = [name for name, text in documents().items() if (DOCS / name).read_text("utf-8") != text]
    assert not stale, "Run `python -m anyzero.config.documents docs`."


def test_the_schema_has_old_names_bounds_and_auto():
    keys = json.loads(documents()["config.schema.json"])["properties"]
    assert keys["bfloat16"] == keys["bf16"]
    assert keys["train_batch_size"]["anyOf"] == [
        {"type": "integer", "exclusiveMinimum": 0},
        {"$ref": "#/$defs/unset"},
    ]
