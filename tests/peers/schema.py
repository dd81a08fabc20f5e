"""schema.py SCHEMA FILE...: prints a line for each config, as an editor would judge it."""

import json
import pathlib
import sys

import jsonschema
import yaml

schema = json.loads(pathlib.Path(sys.argv[1]).read_text())
jsonschema.Draft7Validator.check_schema(schema)
validator = jsonschema.Draft7Validator(schema)
for name in sys.argv[2:]:
    errors = validator.iter_errors(yaml.safe_load(pathlib.Path(name).read_text()))
    print(next((f"{error.json_path}: {error.message}" for error in errors), "valid"))
