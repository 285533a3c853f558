"""Servers from Debian's packages, started as their stock images start them."""

from tests.images.build import image
from tests.images.root import Root

NGINX_CONF = """\
user nginx;
worker_processes 2;
error_log /var/log/nginx/error.log notice;
pid /run/nginx.pid;
events {}
http {
    access_log /var/log/nginx/access.log;
    server { listen 80; root /usr/share/nginx/html; }
}
"""

REDIS_ENTRYPOINT = """\
#!/bin/sh
set -e
case $1 in -*) set -- redis-server "$@" ;; esac
if [ "$1" = redis-server ] && [ "$(id -u)" = 0 ]; then
    find . ! -user redis -exec chown redis {} +
    exec setpriv --reuid redis --regid redis --clear-groups "$0" "$@"
fi
exec "$@"
"""

POSTGRES_ENTRYPOINT = """\
#!/bin/bash
set -euo pipefail
mkdir -p "$PGDATA" /var/run/postgresql
chmod 700 "$PGDATA" || true
if [ "$(id -u)" = 0 ]; then
    chown -R postgres:postgres "$PGDATA" /var/run/postgresql
    exec gosu postgres "$0" "$@"
fi
if [ ! -s "$PGDATA/PG_VERSION" ]; then
    initdb --username=postgres --auth=trust --no-sync
    echo "listen_addresses = '*'" >>"$PGDATA/postgresql.conf"
fi
exec "$@"
"""


@image("nginx:debian", Cmd=["nginx", "-g", "daemon off;"], StopSignal="SIGQUIT")
def nginx(root: Root) -> None:
    """A root master whose workers become uid 101. Serves "Welcome to nginx!" on port 80, and logs to the console."""
    root.debian("nginx", without=["iproute2", "libbpf", "libelf", "libdb", "libkrb5", "libtirpc"])
    root.user("nginx", 101)
    root.write("/etc/nginx/nginx.conf", NGINX_CONF)
    root.link("/var/log/nginx/access.log", "/dev/stdout")
    root.link("/var/log/nginx/error.log", "/dev/stderr")


@image("redis:debian", Entrypoint=["docker-entrypoint.sh"], Cmd=["redis-server"], WorkingDir="/data")
def redis(root: Root) -> None:
    """Becomes uid 999 through setpriv. Has redis-cli."""
    root.debian("redis-server", "util-linux", "coreutils", without=["passwd", "libpam", "libdb"])
    root.user("redis", 999)
    root.folder("/data")
    root.write("/usr/local/bin/docker-entrypoint.sh", REDIS_ENTRYPOINT, 0o755)


@image(
    "postgres:debian",
    Entrypoint=["docker-entrypoint.sh"],
    Cmd=["postgres"],
    Env=["PGDATA=/var/lib/postgresql/data"],
    StopSignal="SIGINT",
)
def postgres(root: Root) -> None:
    """Becomes uid 999 through gosu. Has psql and pg_isready; local connections need no password."""
    root.debian("postgresql", "gosu", "bash", "coreutils", without=["postgresql-common", "postgresql-client-common"])
    root.user("postgres", 999, "/var/lib/postgresql")
    for program in (root / "usr/lib/postgresql").glob("*/bin/*"):
        root.link(f"/usr/local/bin/{program.name}", f"/{program.relative_to(root.path)}")
    root.folder("/var/lib/postgresql/data", 0o1777)
    root.folder("/run/postgresql", 0o3777)
    if not (root / "var/run").is_symlink():
        (root / "var/run").rmdir()
    root.link("/var/run", "/run")
    root.write("/usr/local/bin/docker-entrypoint.sh", POSTGRES_ENTRYPOINT, 0o755)
