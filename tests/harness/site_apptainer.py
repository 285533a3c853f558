"""A setuid Apptainer on a lab's compute nodes, as a site installs it. Use it in a lab of the test's own."""

from tests.harness.lab import ROOT, Lab

APPTAINER = "/run/apptainer"  # for runtime.apptainer
_INSTALL = (ROOT / "lab/rules/site-apptainer").read_text()


def install(lab: Lab, conf: str = "", then: str = "") -> None:
    """`conf` has lines for apptainer.conf. `then` runs as root, with $NODE (a number), $NETWORKS and $PLUGINS."""
    for number in (1, 2):
        lab.sh(_INSTALL + then, stdin=conf, node=f"n{number}", user="root", env={"NODE": number})
