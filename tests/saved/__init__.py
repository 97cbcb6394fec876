"""Files that earlier releases saved, and what their models then gave. See make.py."""

import dataclasses
import json
import re
from pathlib import Path

import jax
import numpy as np

FOLDER = Path(__file__).parent / "format1"
QUERIES = np.array([[0.3, -0.2], [-0.4, 0.9]])
TABLE = {"âge": QUERIES[:, 0], "dose": QUERIES[:, 1], "site": ["mid", "high"]}
_ATTRIBUTES = ("alphas", "coef", "intercept", "mean_loss", "params", "cp", "rss")


def recorded(name):
    """The "expected" outputs or the "fields", from the files that each release has added."""
    files = (json.loads(file.read_text()) for file in FOLDER.glob(f"{name}*.json"))
    return {key: entry for entries in files for key, entry in entries.items()}


def observe(result):
    """What a user can read from a result, by public names alone, as lists for JSON."""
    if callable(result) and getattr(result, "model", result) is not None:
        seen = jax.jit(_outputs)(result)
    elif dataclasses.is_dataclass(result):
        names = [f.name for f in dataclasses.fields(result) if not f.metadata]
        seen = {name: getattr(result, name) for name in names}
    else:
        seen = result._asdict()
    seen = {
        jax.tree_util.keystr(path, simple=True, separator="."): np.array(leaf).tolist()
        for path, leaf in jax.tree.leaves_with_path(seen)
    }
    for name in ("classes", "feature_names", "terms", "predictions"):
        if getattr(result, name, None) is not None:
            values = np.asarray(getattr(result, name))
            seen[name] = f"{values.dtype.kind}: {', '.join(map(str, values))}"
    return seen


def _outputs(model):
    if model.status.ndim:
        return jax.vmap(_outputs)(model)
    columns = len(getattr(model, "feature_names", None) or QUERIES.T)
    if columns > 2:
        return {"status": model.status, "output": model.predict(TABLE)}
    rows = {"offset": QUERIES[:, 0]} if getattr(model, "has_offset", False) else {}
    seen = {
        "status": model.status,
        "output": jax.vmap(model)(QUERIES[:, :columns], **rows),
    }
    if hasattr(model, "n_steps"):
        seen["between"] = model.at(0.2).coef
    return seen | {n: getattr(model, n) for n in _ATTRIBUTES if hasattr(model, n)}


def layout(cls):
    """The fields of a class, with the annotations that `load` holds them to."""
    if not dataclasses.is_dataclass(cls):
        return dict.fromkeys(cls._fields, "")
    return {
        field.name: "static" if field.metadata.get("static") else _axes(field.type)
        for field in dataclasses.fields(cls)
        if not field.metadata.get("added")
    }


def _axes(annotation):
    found = re.search(r"(\w+)\[[\w.]*Array, '(.*?)'\]", str(annotation))
    return "{}[{}]".format(*found.groups()) if found else ""
