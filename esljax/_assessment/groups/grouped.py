"""The models of `by_group`, found by their labels."""

import dataclasses
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from ..._contract.arrays import as_array, require, warn_if_misaligned
from ..._contract.batching import batched
from ..._contract.coefficient_frames import as_frame, require_values, status_names
from ..._contract.labels import NO_CLASS, Labels, encode, name_classes
from ..._contract.linear import Linear
from ..._contract.padding import with_rows_alike
from ..._contract.path import Path
from ..._contract.sample import row_arrays
from ..._contract.status import Result, Status, explain, is_traced
from ..._contract.tables.columns import Table
from ..._contract.tables.schema import Schema
from ..._methods.bases.pipeline import last_fit
from ..batching import joined
from ..losses import is_classifier, labels_of
from .packing import packs


class Grouped(Result, kind="grouped"):
    """A model for each of the sorted `groups`, and perhaps their `summaries` as one batch.

    `group_status` has the status of each group, and `status` is the worst of them.
    """

    group_status: Int[Array, "G"]
    summaries: Any
    # Smoothers keep their rows, so groups of unlike size stay in batches of their own.
    batches: tuple[Any, ...]
    # Each group's place in the batches, taken one after another.
    places: Int[Array, "G"]
    # Coefficients, after any intercept, that a level with no rows leaves without meaning.
    undetermined: Bool[Array, "G terms"] | None
    labels: Labels = eqx.field(static=True)
    schema: Schema = eqx.field(static=True, repr=False)

    trainable_fields = ("batches",)

    @property
    def groups(self) -> np.ndarray:
        """The sorted labels of the groups."""
        return self.labels.array

    @property
    def models(self) -> Any:
        """One batch, in the order of `groups`. Smoothers are padded to the largest group."""
        self._require_single()
        if len(self.batches) == 1:
            return self.batches[0]
        alike = with_rows_alike(self.batches)
        if not can_join(alike):
            raise ValueError(
                "These models differ in shape with the size of their group, so they are not "
                "one batch. Take each by its label, or use predict."
            )
        return joined(alike, self.places)

    @property
    def n_failed(self) -> Int[Array, ""]:
        return jnp.count_nonzero(self.group_status, axis=-1)

    @property
    def n_dropped(self) -> int:
        """How many rows `missing="drop"` left out."""
        return self.schema.n_dropped

    def __getitem__(self, label: Any) -> Any:
        """The model of one group."""
        self._require_single()
        found = np.flatnonzero(np.ndim(label) == 0 and self.groups == label)
        if not len(found):
            raise KeyError(f"There is no group {label!r}.")
        place = int(np.asarray(self.places)[found[0]])
        for batch in self.batches:
            if place < len(batch.status):
                break
            place -= len(batch.status)
        return jax.tree.map(lambda leaf: leaf[place], batch)

    def __iter__(self) -> Any:
        """The labels, as for a dict."""
        return iter(self.labels.values)

    def predict(
        self, X: Any, groups: Any, *, method: str = "predict", **per_row: Any
    ) -> Any:
        """Each row's prediction by the model of its own group.

        `groups` has a label for each row, or names a column of `X`. `method` may name another
        method of the models, such as "predict_proba". The rows come first, also for paths.
        """
        self._require_single()
        if isinstance(groups, str) and (table := Table.of("X", X)) is not None:
            groups = table.given(groups)
        warn_if_misaligned(X=X, groups=groups, **per_row)
        rows, given = self.schema.rows("X", X), as_array("groups", groups)
        if (
            is_traced(given, self.places)
            or given.shape != rows.shape[:1]
            or not len(rows)
        ):
            raise ValueError(
                f"groups must hold a concrete label for each of {len(rows)} rows."
            )
        codes = np.asarray(encode(given, self.groups)[0])
        require("groups", given, codes != NO_CLASS, "among the groups that were fitted")
        per_row = row_arrays(
            self.schema.arguments(X, per_row, "offset"), len(rows), np.dtype(float)
        )
        decodes = method == "predict" and is_classifier(self.batches[0])

        def query(model: Any, rows: Array, per_row: dict[str, Array]) -> Array:
            found = getattr(model, "predict_index" if decodes else method)(
                rows, **per_row
            )
            return found.swapaxes(0, 1) if isinstance(model, Path) else found

        places, parts, origins = np.asarray(self.places)[codes], [], []
        for batch in self.batches:
            for pack in packs(np.where(places < len(batch.status), places, -1)):
                models = jax.tree.map(lambda leaf: leaf[pack.groups], batch)  # noqa: B023
                found = batched(query)(models, *pack.take((rows, per_row))[0])
                parts.append(
                    (found if is_traced(found) else np.asarray(found))[pack.real]
                )
                origins.append(pack.rows[pack.real])
            places = places - len(batch.status)
        found = joined(parts, np.argsort(np.concatenate(origins)))
        labels = labels_of(self.batches[0]) if decodes else None
        return found if labels is None else labels.decode(found)

    def to_frame(self, backend: str = "pandas") -> Any:
        """A "pandas", "polars" or "pyarrow" frame, with a row for each group and term.

        It has the columns of the summaries, or else the estimates, and each group's status.
        Models that have no coefficients give a row for each group.
        """
        self._require_single()
        require_values(self)
        source, last = self.summaries, last_fit(self.batches[0]).model
        if source is None and isinstance(last, Linear) and last.status.ndim == 1:
            source = last_fit(self.models).model
        if source is None:
            columns = {"group": self.groups, "status": status_names(self.group_status)}
            return as_frame(columns, backend)
        source = dataclasses.replace(source, status=self.group_status)
        columns = source._frame_columns(("group", self.groups))
        if self.summaries is None and self.undetermined is not None:
            lost = np.asarray(self.undetermined)[:, None]
            estimate = columns["estimate"].reshape(len(lost), -1, lost.shape[-1])
            columns["estimate"] = np.where(lost, np.nan, estimate).ravel()
        return as_frame(columns, backend)

    def _advice(self, status: Status) -> str:
        failed = np.asarray(self.group_status) == status
        named = name_classes(self.groups, failed, ("group", "groups"))
        parts = [*self.batches, *[self.summaries] * (self.summaries is not None)]
        source = next(
            part for part in parts if (np.asarray(part.status) == status).any()
        )
        advice = (
            source._advice(status)
            if isinstance(source, Result)
            else explain(source, status)[1]
        )
        return f"in {named}: {advice}"


def can_join(batches: Any) -> bool:
    """Whether their members have one structure and the same shapes."""
    first, *others = (
        (jax.tree.structure(batch), [leaf.shape[1:] for leaf in jax.tree.leaves(batch)])
        for batch in batches
    )
    return all(other == first for other in others)
