"""`save` and `load`: the files of format 1, round trips, and files that are refused."""

import dataclasses
import enum
import inspect
import io
import json
import os
import zipfile

import equinox as eqx
import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from saved import FOLDER, layout, observe, recorded
from saved.make import CASES, X, y

import esljax as esl
from esljax._contract.kinds import KINDS
from esljax._contract.status import Result

pytestmark = pytest.mark.quick

FILES = sorted(path.stem for path in FOLDER.glob("*.npz"))
# Bases and the like, of which no public function returns an instance.
NEVER_SAVED = """
    Bagged BayesClassifier Classifier Ensemble EnsembleClassifier EnsembleRegressor
    GaussianClasses HeldOut Hyperplanes Inference KernelMachine KernelModel
    KernelRidgeModel KernelSVMModel Linear LinearRegressor
    Model NeighborModel OffsetModel Path ProbabilisticClassifier Regressor Selected
    Scores SparseRegressor Stacked Step Untested _Passes
""".split()  # noqa: SIM905


def saved(name):
    return esl.load(FOLDER / f"{name}.npz")


def descendants(cls):
    children = {c for c in cls.__subclasses__() if c.__module__.startswith("esljax.")}
    return children.union(*map(descendants, children))


def test_every_class_that_users_get_has_a_kind():
    public = list(vars(esl).values())
    returned = [f.__annotations__["return"] for f in public if inspect.isfunction(f)]
    classes = descendants(Result) | {
        cls
        for cls in public + returned
        if inspect.isclass(cls)
        and (issubclass(cls, eqx.Module) or "_fields" in vars(cls))
    }
    missing = {cls.__name__ for cls in classes - set(KINDS.values())} - {*NEVER_SAVED}
    assert not missing, "Give each a kind (docs/saving.md), or list it as NEVER_SAVED."
    assert len(set(KINDS.values())) == len(KINDS)


def test_no_kind_has_gone_or_changed_its_fields():
    now = {kind: layout(cls) for kind, cls in KINDS.items()}
    assert now == recorded("fields"), "See docs/saving.md, on changes."


def test_every_kind_and_case_has_a_file():
    headers = "".join(members(name)["header.json"].decode() for name in FILES)
    assert [kind for kind in KINDS if f'"kind": "{kind}"' not in headers] == []
    assert FILES == sorted(CASES) == sorted(recorded("expected"))
    assert "esljax." not in headers


@pytest.mark.parametrize("name", FILES)
def test_file_of_format_1_gives_what_it_gave(name, tmp_path):
    result = saved(name)
    seen, expected = observe(result), recorded("expected")[name]
    for key, value in expected.items():
        if isinstance(value, str):
            assert seen[key] == value
        else:
            rtol = 1e-5 if "float32" in name else 1e-9
            assert_allclose(seen[key], value, rtol=rtol, atol=1e-12, err_msg=key)
    batch = jax.tree.map(lambda leaf: np.stack([leaf] * 5), result)
    esl.save(tmp_path / "again", {"one": result, "batch": [batch]})
    again = esl.load(tmp_path / "again")
    assert jax.tree.structure(again["one"]) == jax.tree.structure(result)
    jax.tree.map(same_array, (again["one"], *again["batch"]), (result, batch))


def same_array(actual, expected):
    assert isinstance(actual, jax.Array)
    assert_array_equal(actual, expected, strict=True)


def test_numpy_alone_reads_a_file_as_the_manual_says():
    with np.load(FOLDER / "ols_float32.npz", allow_pickle=False) as file:
        fields = json.loads(file["header.json"])["model"]["fields"]
        coef = file[fields["coef"]["array"]]
    assert fields["schema"]["fields"]["feature_names"] == {"tuple": list(X)}
    assert_allclose(coef, np.linalg.lstsq(X, y)[0], rtol=1e-4)


@pytest.mark.usefixtures("x32")
def test_float64_is_rounded_only_on_request():
    with pytest.raises(ValueError, match="x64 is off.*float32"):
        saved("lda")
    model = esl.load(FOLDER / "ols.npz", dtype="float32")
    with np.load(FOLDER / "ols.npz") as file:
        same_array(model.coef, file["model.coef"].astype(np.float32))


class Colour(enum.IntEnum):
    RED = 0


class OwnModel(Result):
    pass


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda m: dataclasses.replace(m, kernel=abs), "model.kernel is a function"),
        (lambda m: esl.pipeline(esl.standardize, esl.ols), "is a function"),
        (lambda m: (m, OwnModel(m.status)), "model.1 is a OwnModel"),
        (lambda m: {Colour.RED: m}, "Colour"),
        (lambda m: jax.random.key(0), "key<"),
        (lambda m: eqx.filter(m, esl.trainable(m)), "status"),
        (lambda m: dataclasses.replace(m, X=m.X[:3]), "does not fit"),
    ],
)
def test_what_a_file_cannot_hold_is_refused_and_the_old_file_stays(
    make, message, tmp_path
):
    (path := tmp_path / "model.npz").write_text("old")
    with pytest.raises(ValueError, match=message):
        esl.save(path, make(saved("kernel_density")))
    assert path.read_text() == "old"


def test_a_full_disk_leaves_the_old_file_and_no_other(tmp_path, monkeypatch):
    def full(_):
        raise OSError("No space left on device")

    esl.save(path := tmp_path / "model.npz", saved("lda"))
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        esl.save(path, saved("ols"))
    assert list(tmp_path.iterdir()) == [path]
    assert eqx.tree_equal(esl.load(path), saved("lda"))


def test_bad_calls_are_named(tmp_path):
    model = saved("ols")
    with pytest.raises(ValueError, match="first argument"):
        esl.save(model, tmp_path / "model.npz")
    with pytest.raises(ValueError, match="traced"):
        jax.jit(lambda m: esl.save(tmp_path / "model.npz", m))(model)
    with pytest.raises(ValueError, match="not a regular file"):
        esl.save(tmp_path, model)
    with pytest.raises(FileNotFoundError, match="folder"):
        esl.save(tmp_path / "absent" / "model.npz", model)


def members(name):
    with zipfile.ZipFile(FOLDER / f"{name}.npz") as archive:
        return {member: archive.read(member) for member in archive.namelist()}


def npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def edited(old, new, member="header.json"):
    content = members("lda")[member]
    assert old in content
    return {member: content.replace(old, new, 1)}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (lambda: edited(b'"version": 1', b'"version": 2'), "newer.*Upgrade"),
        (lambda: edited(b'"esljax"', b'"other"'), "another program"),
        (lambda: edited(b'"lda"', b'"forest"'), "unknown kind 'forest'"),
        (lambda: edited(b'"priors":', b'"prior":'), "fields.*prior"),
        (lambda: edited(b', "dose"', b""), "column names"),
        (lambda: edited(b"{", b"["), "damaged"),
        (lambda: {"header.json": None}, "no header.json"),
        (lambda: {"model.coef.npy": None}, "model.coef.npy is missing"),
        (lambda: {"model.coef.npy": npy(np.ones(3))}, "model.coef is.*header says"),
        (lambda: {"model.coef.npy": npy(np.array([None]))}, "model.coef is"),
        (lambda: {"model.coef.npy": npy(np.ones((2, 3)))[:-8]}, "does not hold"),
        (lambda: {"model.status.npy": npy(np.int32(3))}, "codes of esljax.Status"),
        (lambda: {"extra.npy": npy(np.ones(3))}, "does not mention extra"),
        (
            lambda: (
                edited(b'"<f8", "shape": [3]', b'"<f8", "shape": [4]')
                | {"model.priors.npy": npy(np.ones(4))}
            ),
            "does not fit",
        ),
    ],
)
def test_a_file_that_is_newer_or_inconsistent_says_so(changes, message, tmp_path):
    with zipfile.ZipFile(path := tmp_path / "model.npz", "w") as archive:
        for name, content in (members("lda") | changes()).items():
            if content is not None:
                archive.writestr(name, content)
    with pytest.raises(ValueError, match=message):
        esl.load(path)


def test_damage_anywhere_is_an_error_or_harmless(tmp_path):
    whole, path = (FOLDER / "ols.npz").read_bytes(), tmp_path / "model.npz"
    model, refused = saved("ols"), 0
    for at in range(0, len(whole), 11):
        path.write_bytes(whole[:at])
        with pytest.raises(ValueError, match="truncated|not an NPZ"):
            esl.load(path)
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 0x55]) + whole[at + 1 :])
        try:
            assert eqx.tree_equal(esl.load(path), model)
        except ValueError:
            refused += 1
    assert refused > len(whole) / 22
