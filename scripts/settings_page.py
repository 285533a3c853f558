"""Prints docs/settings.md, from the docstrings of the settings' fields."""

import itertools
import json
from typing import Any, Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from hpk.base.units import format_duration, format_size
from hpk.config.document import all_fields, choices
from hpk.config.settings import DURATION, SIZE, Settings

INTRODUCTION = """\
# Settings

<!-- `make docs` writes this page, from scripts/settings_page.py and the docstrings in hpk/config/. -->

This page lists every setting, and says how to change one. Yours are YAML in `$HPK_HOME/config.yaml`, which is
`~/.hpk/config.yaml` by default. A site can [supply defaults](site-settings.md) for them.

```yaml
slurm:
  account: my-project
  time: 2h
images:
  mirrors: {docker.io: "https://mirror.example.org"}
```

`--set KEY=VALUE` on `hpk up` or `hpk doctor` takes a dotted key and a YAML value. If all values are valid, they are
written to that file, whose comments stay. An unknown key is refused with the nearest known one. On `hpk run` and
`hpk plan`, `--set` holds for that one command.

```sh
hpk up --set slurm.account=my-project --set slurm.memory=2G
hpk up --set 'images.mirrors={docker.io: "http://login:5000"}'   # replaces the map
hpk up --set images.mirrors.quay.io=http://login:5001            # changes one entry
hpk up --set slurm.account=                                      # back to the default
```

A change applies at the next [`hpk up`](commands.md#hpk-up). Running pods go on.

| Kind | How to write it |
|---|---|
| size | `512Mi`, `4G`, `4 GB`. K, M, G and T are powers of 1024, as in Slurm. |
| duration | `90s`, `1h30m`, `2 days`, or Slurm's `30:00`, `1:30:00` and `1-00:00:00`. |
| path | `~` and `$NAME` are expanded. A relative path starts at `$HPK_HOME`, or with `--set` at the working folder. |
| text | It stays as typed: `no`, `010` and `1.10` need no quotes. |

A bare number is bytes or seconds, unless the key says otherwise."""


def shown(field: FieldInfo) -> str:
    default: Any = field.get_default(call_default_factory=True)
    if default in (None, "", (), {}):
        return ""
    if SIZE in field.metadata:
        return f"`{format_size(default)}`"
    if DURATION in field.metadata:
        return f"`{format_duration(default)}`"
    return f"`{default if isinstance(default, str) else json.dumps(default)}`"


def meaning(field: FieldInfo) -> str:
    words = [
        f"`{word}`" for kind in choices(field.annotation) if get_origin(kind) is Literal for word in get_args(kind)
    ]
    text = " ".join((field.description or "").split()).replace("|", r"\|")
    return f"{text} One of {', '.join(words)}." if words else text


def main() -> None:
    print(INTRODUCTION)
    for section, fields in itertools.groupby(all_fields(Settings), key=lambda entry: entry[0][0]):
        print(f"\n## {section}\n\n| Key | Default | Meaning |\n|---|---|---|")
        for key, field in fields:
            print(f"| `{'.'.join(key)}` | {shown(field)} | {meaning(field)} |")


if __name__ == "__main__":
    main()
