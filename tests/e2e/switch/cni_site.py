"""Sets up a lab's compute nodes as docs/cni.md tells an administrator to."""

import re

from tests.harness.lab import PROGRAMS, ROOT, Lab

# Apptainer is setuid only at the prefix that it was built for. That is under /home, and gets a tmpfs of the node's own.
INSTALL = rf"""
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
ln -s {PROGRAMS}/lib/cni/* "$PLUGINS"
ln -s "$prefix/bin/apptainer" /run/apptainer
{{ cat; echo "cni configuration path = $NETWORKS"; echo "cni plugin path = $PLUGINS"; }} >>"$prefix/etc/apptainer/apptainer.conf"
"""
SETTINGS = {"network.mode": "cni", "network.cni": "hpk,hpk-out", "runtime.apptainer": "/run/apptainer"}


def follow_recipe(lab: Lab) -> None:
    blocks = dict(re.findall(r"(?ms)^```(\w+)\n(.*?)^```", (ROOT / "docs/cni.md").read_text()))
    allowed = blocks["ini"].replace("groups = users", "users = alice, bob")
    for number in (1, 2):
        env = {"NODE": number, "DEVICE": "eth0"}
        lab.sh(INSTALL + blocks["bash"], stdin=allowed, node=f"n{number}", user="root", env=env)
