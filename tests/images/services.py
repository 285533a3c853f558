"""Programs from Debian's packages that change users, or that check who owns a file."""

from tests.images.build import image
from tests.images.root import Root

SUPERVISOR = """\
[supervisord]
nodaemon=true
logfile=/dev/null
logfile_maxbytes=0
pidfile=/tmp/supervisord.pid
[program:worker]
command=sh -c 'echo $(id -u) $(id -g) >/tmp/supervised; exec sleep 3600'
user=app
"""
S6_SERVICE = "#!/bin/sh\nexec s6-setuidgid app sh -c 'echo $(id -u) $(id -g) >/tmp/s6; exec sleep 3600'\n"


@image("services:debian", Cmd=["sleep", "3600"])
def services(root: Root) -> None:
    """OpenSSH, sudo, su, runuser, gosu, s6 and supervisord. The user app is 1000, and also in the group 1500."""
    packages = "openssh-server", "openssh-client", "sudo", "util-linux", "coreutils", "s6", "supervisor", "gosu"
    root.debian(*packages, without=["init-system", "ucf", "runit", "adduser", "libdb", "procps", "lsb-base"])
    root.user("app", 1000, "/home/app")
    root.user("sshd", 100, "/run/sshd")
    root.write("/etc/group", (root / "etc/group").read_text() + "tty:x:5:\nstaff:x:1500:app\n")
    root.write("/etc/shadow", "root:*:1::::::\napp:*:1::::::\n", 0o600)
    root.folder("/home/app")
    root.folder("/run/sshd")
    for name in ("auth", "account", "session", "session-noninteractive", "password"):
        kind = name.partition("-")[0]
        root.write(f"/etc/pam.d/common-{name}", f"{kind} required pam_unix.so\n")
    root.write("/etc/nsswitch.conf", "passwd: files\ngroup: files\nshadow: files\nhosts: files dns\n")
    root.write("/etc/ssh/sshd_config", (root / "usr/share/openssh/sshd_config").read_text())
    root.write("/etc/supervisord.conf", SUPERVISOR)
    root.write("/etc/services.d/worker/run", S6_SERVICE, 0o755)
    root.inside("chown", "app:app", "/home/app")
