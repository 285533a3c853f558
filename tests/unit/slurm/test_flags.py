import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpk.base.units import parse_time
from hpk.model.flags import FlagError, join_flags, merge_flags, parse_flags
from hpk.model.hostlist import expand_hosts


@pytest.mark.parametrize(
    "text",
    [
        "--partition=debug --ntasks=4 --overcommit",
        "-p debug -n4 -O",
        "--part debug -On 4",
        "\ufeff  --partition 'debug' \\\r\n\t--ntasks=1\xa0--ntasks \"4\"\r\n--overc\n",
    ],
)
def test_all_spellings_mean_the_same(text):
    assert parse_flags(text) == {"partition": "debug", "ntasks": "4", "overcommit": None}


def test_shell_syntax_is_text():
    assert parse_flags("--constraint='a&b|$(id)' --wckey=`id`;# --spank-x=1") == {
        "constraint": "a&b|$(id)",
        "wckey": "`id`;#",
        "spank-x": "1",
    }


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("--wrap=id", "--wrap"),
        ("--wr id", "--wrap"),
        ("--arr=1-3", "--array"),
        ("-a1-3", "--array"),
        ("-Ho x", "--output"),
        ("--output x", "--output"),
        ("--requeue", "--requeue"),
        ("-W", "--wait"),
        ("-M other", "--clusters"),
        ("--ntask=4", "ambiguous"),
        ("-n 2 script.sh", "'script.sh'"),
        ("--exclusive user", "'user'"),
        ("-n1 : -n2", "':'"),
        ("--", "'--'"),
        ("--partition", "needs a value"),
        ("-p --mem=1G", "needs a value"),
        ("-Z", "-Z"),
        ("--qos='a", "closing quotation"),
        ("--qos='a\nb'", "control character"),
        ("--qos=a\0", "control character"),
        ("-v " * 5000, "longer than"),
    ],
    ids=lambda value: repr(value[:20]),
)
def test_refusals_name_the_cause(text, named):
    with pytest.raises(FlagError, match=named):
        parse_flags(text)


@pytest.mark.parametrize(
    ("below", "above", "merged"),
    [
        ("--mem=1G -c1", "--mem-per-cpu=2G", "-c1 --mem-per-cpu=2G"),
        ("--mem-per-cpu=1G -c1", "--mem=2G --cpus-per-gpu=4", "--mem=2G --cpus-per-gpu=4"),
        ("--gres=gpu:1", "-G 2", "-G 2"),
        ("--gpus=1", "--gres=gpu:a100:2", "--gres=gpu:a100:2"),
        ("--gres=gpu:1", "--gres=tmp:9G", "--gres=gpu:1,tmp:9G"),
        ("--gres=gpu:1,tmp:9G", "--gpus-per-task=1", "--gres=tmp:9G --gpus-per-task=1"),
        ("--gres=gpu:1", "--gres=none", "--gres=none"),
        ("-c2 --gres=gpu:1", "--tres-per-task=cpu=4", "--gres=gpu:1 --tres-per-task=cpu=4"),
    ],
)
def test_a_flag_displaces_its_rivals(below, above, merged):
    assert merge_flags(parse_flags(below), parse_flags(above)) == parse_flags(merged)


@given(
    st.lists(st.sampled_from(["-", "--", "n", "p", "mem", "wr", "=", " ", "'", "\\", "4", "é", "\n", "k"])).map("".join)
)
def test_what_is_accepted_reads_back_the_same(text):
    with contextlib.suppress(FlagError):
        flags = parse_flags(text)
        try:
            assert parse_flags(join_flags(flags)) == flags
        except FlagError as error:
            raise AssertionError(error) from error


def test_times_and_hosts():
    times = {"5": 300, "5:30": 330, "1:00:00": 3600, "2-3": 183600, "1-0:30": 88200, "90m": 5400, "Unlimited": None}
    assert {text: parse_time(text) for text in times} == times
    assert expand_hosts("n[08-10,12],r[1-2]c[3],gpu") == ["n08", "n09", "n10", "n12", "r1c3", "r2c3", "gpu"]
    with pytest.raises(ValueError, match="too many"):
        expand_hosts("n[1-99999999999]")
