"""Whatever a file holds, a reader gives a sound result or an InvalidInputError."""

import contextlib
import json
import re
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxbellman as jb

MODELS = Path(__file__).parent / "fixtures" / "models"
TOKENS = st.sampled_from(
    [
        *b"0 1 2 -1 0.5 1/3 1/0 1e400 1e308 -inf nan 007 1,234 4294967296 new run state P".split(),
        *b'true null [] {} # #END 0="a" \\ud800 \xff \x00'.split(),
        *(bytes([character]) for character in b"\n\r\t ,;:\"'[]{}%"),
        b"",
        b"9" * 30,
    ]
)
ANY_JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 2) | st.floats() | st.text(max_size=2),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.sampled_from("01P"), inner),
)
ANY_ARRAY = st.builds(
    lambda shape, fill, dtype: np.full(shape, fill).astype(dtype),
    st.lists(st.integers(0, 4), max_size=3) | st.sampled_from([(4,), (7,), (4, 3)]),
    st.sampled_from([0, 1, -1, 0.5, 7]),
    st.sampled_from(["?", "u1", ">i8", "f2", "f8", "c8", "U3", "S3", "V4"]),
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("properties")


@pytest.fixture(scope="module")
def mdp():
    return jb.load(MODELS / "machine.csv")


@st.composite
def damaged(draw, whole):
    pieces = re.findall(rb"[\w.]+|.", whole, re.DOTALL)
    for _ in range(draw(st.integers(1, 3))):
        start = draw(st.integers(0, len(pieces)))
        pieces[start : start + draw(st.sampled_from([1, 1, 1, 0, 2, 9, 999]))] = [draw(TOKENS)]
    return b"".join(pieces)


def check(path, **options):
    with contextlib.suppress(jb.InvalidInputError):
        mdp = jb.load(path, **options)
        transitions = mdp.transitions()
        sums = np.zeros(mdp.available.shape)
        np.add.at(sums, transitions[:2], transitions.probability)
        np.testing.assert_allclose(sums[~mdp.terminal], mdp.available[~mdp.terminal])
        assert np.isfinite(transitions.reward).all()


MODEL_FILES = ["machine.csv", "machine.json", "ruin.tra", "bold.tra", "version1_outcomes.npz"]
SIDE_FILES = {
    "ruin.lab": "labels",
    "bold.lab": "labels",
    "ruin.srew": "state_rewards",
    "ruin.trew": "transition_rewards",
    "bold.state.rew": "state_rewards",
    "bold.trans.rew": "transition_rewards",
}


@pytest.mark.parametrize("name", [*MODEL_FILES, *SIDE_FILES])
@given(data=st.data())
def test_a_damaged_file(folder, name, data):
    content = data.draw(damaged((MODELS / name).read_bytes()) | st.binary(max_size=30))
    (folder / name).write_bytes(content)
    if name in SIDE_FILES:
        check(MODELS / f"{name[:4]}.tra", **{SIDE_FILES[name]: folder / name})
    else:
        check(folder / name)


@given(ANY_JSON)
def test_any_json(folder, document):
    (folder / "any.json").write_text(json.dumps(document))
    check(folder / "any.json")


@pytest.mark.parametrize("name", ["outcomes", "dense", "pairs", "foreign"])
@given(data=st.data())
def test_any_array_in_a_model(folder, name, data):
    with np.load(MODELS / f"version1_{name.replace('foreign', 'dense')}.npz") as archive:
        arrays = dict(archive)
    if name == "foreign":
        arrays["state_names"] = arrays.pop("jaxbellman_version") + np.arange(2)
    arrays[data.draw(st.sampled_from(sorted(arrays)))] = data.draw(ANY_ARRAY)
    np.savez(folder / "any.npz", **arrays)
    check(folder / "any.npz")


@given(damaged((MODELS / "machine_policies.csv").read_bytes()) | ANY_ARRAY)
@settings(max_examples=2 * settings().max_examples)
def test_any_policy(folder, mdp, content):
    if isinstance(content, bytes):
        (path := folder / "policy.csv").write_bytes(content)
    else:
        np.save(path := folder / "policy.npy", content)
    with contextlib.suppress(jb.InvalidInputError):
        policy = jb.load_policies(path, mdp)
        if policy.dtype.kind == "f":
            np.testing.assert_allclose((policy * mdp.available).sum(-1)[..., :3], 1, atol=1e-3)
        else:
            assert mdp.available[np.arange(3), policy[..., :3]].all()


@given(st.lists(st.text("01.-=' \n\",a\xe9", max_size=3), min_size=2, max_size=2, unique=True))
def test_any_names_come_back_or_are_refused_when_saved(folder, names):
    mdp = jb.MDP.from_dense(np.full((2, 2, 2), 0.5), [1, 2], state_names=names, action_names=names)
    for name in ("names.csv", "names.json"):
        try:
            jb.save(mdp, folder / name)
        except jb.InvalidInputError:
            continue
        loaded = jb.load(folder / name)
        assert list(loaded.state_names or "01") == list(loaded.action_names or "01") == names
