"""IR written by hand."""

import json


def op(name, inputs, output, **params):
    return {"op": name, "inputs": inputs, "outputs": [output], "params": params, "meta": {}}


def write_ir(path, *ops):
    path.write_text(json.dumps({"ir_version": 1, "ops": ops}))
    return path
