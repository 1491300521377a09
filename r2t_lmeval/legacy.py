"""Reading what earlier releases stored. Nothing else in the package knows their formats, and nothing writes them."""

from typing import Any

Json = dict[str, Any]


def upgrade_record(record: Json) -> Json:
    """Up to 0.2, a primed run that thought in Base mode was recorded as Reasoning."""
    asked = record.get("mode_asked", record["mode"])
    return record | {"mode_asked": asked, "mode": asked if record.get("rotation") else record["mode"]}
