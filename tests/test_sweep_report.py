"""The report, read as a browser would parse it, and the summaries behind it."""

import base64
import contextlib
import sys
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import oracle
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from test_sweep import FIXTURES, column, forest

import jaxbellman as jb
from jaxbellman.cli.app import main
from jaxbellman.sweep import load_results, run, terminal, write_report
from jaxbellman.sweep.manifest import Chunk
from jaxbellman.sweep.summary import N_BEST, summarise


class Page(HTMLParser):
    """`tables` are lists of rows, each a dictionary by heading."""

    def __init__(self, path):
        super().__init__()
        self.tags, self.text, self._tables = [], "", []
        self.feed(path.read_text(encoding="utf-8"))
        self.tables = [
            [dict(zip(head, row, strict=True)) for row in body] for head, *body in self._tables
        ]

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))
        self._start = len(self.text)
        if tag == "table":
            self._tables.append([])
        if tag == "tr":
            self._tables[-1].append([])

    def handle_data(self, data):
        self.text += data

    def handle_endtag(self, tag):
        if tag in ("td", "th"):
            self._tables[-1][-1].append(self.text[self._start :])


def test_best_policies_ties_spread_and_plots(tmp_path):
    policies = oracle.random_policies((22,), 3, 2)
    policies[1::2] = [1, 0]  # optimal, eleven times over six chunks
    np.save(tmp_path / "policies.npy", policies)
    results = run(forest({"file": tmp_path / "policies.npy"}), tmp_path / "out")
    page = Page(write_report(load_results(tmp_path / "out")))
    best, spread = page.tables
    returns = oracle.values(*oracle.arrays_of(mdp := results.model()), policies, [0.5, 0.95])
    for g, expected in enumerate((returns @ np.asarray(mdp.initial)).T):
        assert (best[g]["best"], best[g]["ties"]) == ("1", "3, 5, 7, 9, 11, 13, 15, 17 and 2 more")
        assert float(best[g]["return"]) == pytest.approx(expected.max(), rel=1e-8)
        for name, level in {"worst": 0, "25%": 0.25, "median": 0.5, "best": 1}.items():
            quantile = np.quantile(expected, level, method="inverted_cdf")
            assert float(spread[g][name]) == pytest.approx(quantile, rel=1e-5)
        assert spread[g]["largest bound"] == f"{column(results, 'error_bound')[:, g].max():.1e}"
    assert "= 3" in terminal.describe_results(results, 0)

    [source] = [
        value for _, keys in page.tags for key, value in keys.items() if key in ("src", "href")
    ]
    kind, _, picture = source.partition(",")
    assert kind == "data:image/svg+xml;base64"
    assert ElementTree.fromstring(base64.b64decode(picture)).tag.endswith("svg")


def test_names_stay_text(tmp_path):
    name = "<script>a & b</script>"
    table = tmp_path / "<b>.csv"
    lines = (f"{policy},{state},0,1\n" for policy in (name, *"bcd") for state in range(3))
    table.write_text("policy,state,action,probability\n" + "".join(lines))
    config = forest({"file": table}, grid={"policies.file": [table]})
    page = Page(write_report(run(config, tmp_path / "<i>")))
    assert page.tables[1][0]["best"] == name
    assert not {"script", "b", "i"} & {tag for tag, _ in page.tags}


def test_infinite_returns_at_gamma_one(tmp_path):
    config = forest({"kind": "all_deterministic"}, gammas={"values": [1, 0]})
    best, spread = Page(write_report(run(config, tmp_path))).tables
    assert (best[0]["return"], best[0]["ties"]) == ("inf", "1, 2, 3")  # those that wait in state 0
    assert (spread[0]["best"], spread[0]["failed"]) == ("inf", "0")


def test_an_unfinished_sweep_with_failures_says_so(tmp_path, capsys):
    run(forest(solver={"rtol": 0}), tmp_path, throw=False)
    max((tmp_path / "results").iterdir()).unlink()
    with contextlib.suppress(SystemExit):
        main(["report", str(tmp_path)])
    out, err = capsys.readouterr()
    assert out == f"{tmp_path / 'report.html'}\n"
    page = Page(tmp_path / "report.html")
    for text in (page.text, err):
        assert "unfinished: 16 of 20 pairs" in text
        assert "16 pairs missed the tolerance" in text
    assert [(row["best"], row["failed"]) for row in page.tables[1]] == [("-", "8")] * 2


def test_a_grid_of_format_version_1_without_matplotlib(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    results = load_results(FIXTURES / "version_1")
    with contextlib.suppress(SystemExit):
        main(["report", str(results.folder), "--out", str(tmp_path / "page.html")])
    page = Page(tmp_path / "page.html")
    assert [row["policies.seed"] for row in page.tables[0]] == ["1", "2"]
    assert len(page.tables) == 5
    assert "'plot' extra" in page.text
    assert "'plot' extra" in capsys.readouterr().err
    with pytest.raises(jb.InvalidInputError, match=r"must end in \.html"):
        write_report(results, tmp_path / "manifest.json")


@given(
    arrays(float, (9, 2), elements=st.sampled_from([-np.inf, -1, 0, 2, np.inf, np.nan])),
    arrays(np.int32, (9, 2), elements=st.sampled_from([0, 0, 1, 2])),
    st.integers(1, 8),
)
def test_summaries_of_parts_add_up_to_a_plain_sort(returns, status, cut):
    columns = {"expected_return": returns, "error_bound": np.zeros((9, 2)), "status": status}
    head, tail = (
        summarise(Chunk(0, a, z - a), {name: part[a:z] for name, part in columns.items()}, "lu")
        for a, z in ((0, cut), (cut, 9))
    )
    whole = tail + head
    for g in range(2):
        ranked = [i for i in range(9) if status[i, g] == 0 and not np.isnan(returns[i, g])]
        ranked.sort(key=lambda i: -returns[i, g])
        assert whole.best[g].tolist() == (ranked + [-1] * N_BEST)[:N_BEST]
    assert (whole.n_pairs, whole.failures.total()) == (18, np.count_nonzero(status))
