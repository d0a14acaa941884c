"""Validates every example in spec.json against its schema, and prints their count."""

import json
import sys
from pathlib import Path

import openapi_schema_validator

spec = json.loads(Path("spec.json").read_text())
validator = getattr(openapi_schema_validator, f"{sys.argv[1]}Validator")
count = 0
for operations in spec["paths"].values():
    for operation in operations.values():
        for body in (operation.get("requestBody", {}), *operation["responses"].values()):
            for content in body.get("content", {}).values():
                for example in content.get("examples", {}).values():
                    schema = content["schema"] | {"components": spec["components"]}
                    validator(schema).validate(example["value"])
                    count += 1
print(count)
