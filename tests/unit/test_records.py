import dataclasses
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpk.base import records
from hpk.base.frozen import frozen
from hpk.model.cause import Cause
from hpk.model.plan import Plan
from hpk.model.report import ContainerReport, Report, Run
from hpk.state.files import read_record, remove_tree, write_record
from tests.unit.pods import container, plan_of, pod


def built(kind, **given):
    """Hypothesis sees no signature, so it is told which fields to infer."""
    needed = [each.name for each in dataclasses.fields(kind) if each.default is each.default_factory]
    return st.builds(kind, **dict.fromkeys(needed, ...) | given)


times = st.floats(0, 2e9)
runs = built(Run, started_at=times, finished_at=st.none() | times, message=st.text())
containers = built(ContainerReport, run=st.none() | runs, waiting=st.none() | built(Cause))
reports = built(Report, started_at=times, containers=st.lists(containers, max_size=3).map(tuple))
anything = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
)


@given(reports)
def test_a_report_survives_the_round_trip(report):
    assert records.loads(Report, records.dumps(report)) == report


def test_a_plan_survives_the_round_trip():
    probe = {"httpGet": {"port": 80, "httpHeaders": [{"name": "a", "value": "b"}]}}
    plan = plan_of(pod(container(livenessProbe=probe, env=[{"name": "A", "value": "\udcff"}])))
    assert records.loads(Plan, records.dumps(plan)) == plan


@given(reports, st.data())
def test_a_record_cut_short_is_never_misread(report, data):
    text = records.dumps(report)
    with pytest.raises(records.BadRecordError):
        records.loads(Report, text[: data.draw(st.integers(0, len(text) - 1))])


@given(reports, st.sampled_from(list(Report.__dataclass_fields__)), anything)
def test_a_wrong_value_is_refused_or_read_as_written(report, field, value):
    try:
        read = records.from_json(Report, records.to_json(report) | {field: value})
    except records.BadRecordError:
        return
    assert json.loads(records.dumps(read))[field] == value


def test_fields_from_a_later_release_are_ignored_and_missing_ones_have_defaults():
    assert records.from_json(Cause, {"reason": "A", "later": 1}) == Cause("A", "")


def test_a_damaged_file_is_named(tmp_path):
    assert read_record(tmp_path / "file", Cause) is None
    write_record(tmp_path / "file", Cause("A"))
    assert read_record(tmp_path / "file", Cause) == Cause("A")
    (tmp_path / "file").write_text('{"reas')
    with pytest.raises(records.BadRecordError, match="file is damaged"):
        read_record(tmp_path / "file", Cause)


def test_removing_a_tree_follows_no_link(tmp_path):
    (tmp_path / "kept").mkdir()
    (tmp_path / "kept/file").touch()
    (tmp_path / "tree/locked").mkdir(parents=True)
    (tmp_path / "tree/locked/link").symlink_to(tmp_path / "kept")
    (tmp_path / "tree/locked").chmod(0o500)
    (tmp_path / "top").symlink_to(tmp_path / "kept")
    remove_tree(tmp_path / "tree")
    remove_tree(tmp_path / "top")
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["file", "kept"]


def test_a_frozen_record_acts_as_a_frozen_dataclass():
    @frozen
    class Pair:
        first: int
        second: tuple[int, ...] = ()

    pair = Pair(1)
    assert {pair: "found"}[Pair(first=1, second=())] == "found"
    assert pair != dataclasses.replace(pair, second=(2,)) == Pair(1, (2,))
    assert pair != (1, ())
    assert repr(pair).endswith("Pair(first=1, second=())")
    for name in ("first", "second", "other"):
        with pytest.raises(dataclasses.FrozenInstanceError):
            setattr(pair, name, 2)


@pytest.mark.parametrize(
    ("values", "named"), [((), {}), (("a", "b", "c"), {}), (("a", "b"), {"reason": "a"}), (("a", "b"), {"other": 1})]
)
def test_a_frozen_record_refuses_missing_and_spare_values(values, named):
    with pytest.raises(TypeError, match="Cause"):
        Cause(*values, **named)
