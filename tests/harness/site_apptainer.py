"""A setuid Apptainer on a lab's compute nodes, as a site installs it. Use it in a lab of the test's own."""

from tests.harness.lab import PROGRAMS, Lab

APPTAINER = "/run/apptainer"  # for runtime.apptainer

# Apptainer is setuid only at the prefix that it was built for. That is under /home, and gets a tmpfs of the node's own.
_INSTALL = rf"""
tools=$(echo /opt/hpk/tools/*/libexec/apptainer) tools=${{tools%/*/*}}
prefix=$("$tools/bin/apptainer" buildcfg | sed -n 's/^PREFIX=//p')
top=$(cut -d/ -f1-3 <<<"$prefix")
mkdir -p "$top" && mount -t tmpfs -o mode=755 site "$top"
NETWORKS=$prefix/etc/apptainer/network PLUGINS=$prefix/libexec/apptainer/cni
mkdir -p "$NETWORKS" "$PLUGINS" "$prefix"/{{bin,libexec/apptainer/bin,var/apptainer/mnt/session}}
cp "$tools/bin/apptainer" "$prefix/bin"
cp -r "$tools/etc/apptainer" "$prefix/etc"
ln -s "$tools/lib" "$prefix/lib"
install -m 4755 "$tools/libexec/apptainer/bin/starter" "$prefix/libexec/apptainer/bin/starter-suid"
cp "$tools/libexec/apptainer/bin/starter" "$prefix/libexec/apptainer/bin"
ln -s {PROGRAMS}/lib/cni/* "$PLUGINS"
ln -s "$prefix/bin/apptainer" {APPTAINER}
printf '%s\n' "$(cat)" "cni configuration path = $NETWORKS" "cni plugin path = $PLUGINS" \
    >>"$prefix/etc/apptainer/apptainer.conf"
"""


def install(lab: Lab, conf: str = "", then: str = "") -> None:
    """`conf` has lines for apptainer.conf. `then` runs as root, with $NODE (a number), $NETWORKS and $PLUGINS."""
    for number in (1, 2):
        lab.sh(_INSTALL + then, stdin=conf, node=f"n{number}", user="root", env={"NODE": number})
