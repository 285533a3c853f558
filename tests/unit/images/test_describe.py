import pytest

from hpk.images.describe import with_assignments


@pytest.mark.parametrize(
    ("line", "added"),
    [
        ('  export A="two words"  # why', "A=two words"),
        ("A=/opt/bin:$OLD", "A=/opt/bin:old"),
        ("A=${UNSET:-/data}/'$OLD'", "A=/data/$OLD"),
        ("export A=$(hostname)", None),
        ("A=`hostname`", None),
        ("A=1 command", None),
        ("# A=1", None),
    ],
)
def test_only_plain_assignments_of_a_definition_file_count(line: str, added: str | None) -> None:
    assert with_assignments(("OLD=old",), line) == ("OLD=old", *filter(None, [added]))
