"""The folder that becomes a test image, and ways to fill it from packages. Nothing is installed on this machine."""

import fcntl
import shutil
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path
from urllib.parse import unquote

from hpk.tools.install import install_packages
from hpk.tools.lock import read_lock

CONSTRAINTS = Path(__file__).with_name("constraints.txt")
# Dependencies that only installation scripts or unused features need, and that are slow to unpack.
_NEEDLESS = ("perl", "libperl", "libllvm", "libz3", "locales", "libc-l10n", "debconf", "dpkg", "libsystemd-shared")
_PASSWD = "root:x:0:0:root:/root:/bin/sh\nnobody:x:65534:65534:nobody:/nonexistent:/bin/false\n"


def run(*command: str | Path, **options: object) -> str:
    result = subprocess.run(command, capture_output=True, text=True, timeout=1200, **options)
    assert result.returncode == 0, f"{' '.join(map(str, command))}:\n{result.stdout}{result.stderr}"
    return result.stdout


class Root:
    """Starts with /etc/passwd, /tmp and busybox, whose applets come last on the image's PATH."""

    def __init__(self, path: Path, cache: Path) -> None:
        self.path = path
        self._debs = cache / "debs"
        self._debs.mkdir(exist_ok=True)
        self.write("/etc/passwd", _PASSWD)
        self.write("/etc/group", "root:x:0:\nnogroup:x:65534:\n")
        self.folder("/tmp", 0o1777)
        self.folder("/root", 0o700)
        self.copy(Path("/bin/busybox"), "/busybox/busybox")
        for applet in set(run("/bin/busybox", "--list").split()) - {"busybox"}:
            self.link(f"/busybox/{applet}", "busybox")

    def __truediv__(self, name: str) -> Path:
        return self.path / name.lstrip("/")

    def folder(self, name: str, mode: int = 0o755) -> None:
        (self / name).mkdir(parents=True, exist_ok=True)
        (self / name).chmod(mode)

    def write(self, name: str, text: str, mode: int = 0o644) -> None:
        self._vacate(name).write_text(text)
        (self / name).chmod(mode)

    def copy(self, source: Path, name: str) -> None:
        shutil.copy(source, self._vacate(name))

    def link(self, name: str, target: str) -> None:
        self._vacate(name).symlink_to(target)

    def user(self, name: str, uid: int, home: str = "/nonexistent") -> None:
        self.write("/etc/passwd", (self / "etc/passwd").read_text() + f"{name}:x:{uid}:{uid}::{home}:/bin/sh\n")
        self.write("/etc/group", (self / "etc/group").read_text() + f"{name}:x:{uid}:\n")

    def debian(self, *packages: str, without: Iterable[str] = ()) -> None:
        """Unpacks the packages, a shell, and what they depend on, bar the names that start as one in `without`."""
        plan = self._apt("--simulate", "--no-install-recommends", "install", "dash", *packages)
        needed = [line.split()[1] for line in plan.splitlines() if line.startswith("Inst ")]
        skipped = (*_NEEDLESS, *without)
        self.debian_alone("base-files", *(name for name in needed if name in packages or not name.startswith(skipped)))

    def debian_alone(self, *packages: str) -> None:
        # Run where nothing is downloaded yet, apt names every file.
        listing = self._apt("download", "--print-uris", *packages)
        files = {name.partition("_")[0]: name for name in (line.split()[1] for line in listing.splitlines())}
        with (self._debs / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if missing := [unquote(package) for package, file in files.items() if not (self._debs / file).exists()]:
                draft = self._debs / "draft"
                draft.mkdir(exist_ok=True)
                self._apt("download", *missing, cwd=draft)
                for file in draft.iterdir():
                    file.rename(self._debs / file.name)
        for package in dict.fromkeys(packages):
            unpack = 'dpkg-deb --fsys-tarfile "$1" | tar -x --keep-directory-symlink -C "$2"'
            run("bash", "-o", "pipefail", "-c", unpack, "-", self._debs / files[package], self.path)

    def conda(self, *names: str) -> None:
        """Programs that linux-64.toml pins, as /usr/local, which must not exist yet."""
        packages = [package for package in read_lock(Path(__file__).parent) if package.name in names]
        install_packages(packages, self / "usr/local", lambda text: None)

    def python(self, *requirements: str, warm: str = "") -> None:
        """Debian's Python with packages from PyPI. The statement `warm` is run to compile the modules that it uses."""
        self.debian("python3", "libstdc++6")  # which wheels take for granted
        self.link("/usr/local/bin/python", "/usr/bin/python3")
        site = self / f"usr/local/lib/python{sys.version_info.major}.{sys.version_info.minor}/dist-packages"
        run(sys.executable, "-m", "pip", "install", "--no-compile", "-c", CONSTRAINTS, "--target", site, *requirements)
        for script in site.glob("bin/*"):
            text = script.read_text().replace(sys.executable, "/usr/bin/python3")
            self.write(f"/usr/local/bin/{script.name}", text, 0o755)
        for data in ("share", "etc"):
            if (site / data).exists():
                shutil.move(site / data, self / "usr/local" / data)
        self.inside("python3", "-c", warm)

    def inside(self, *command: str) -> str:
        """Runs a command in the image as it is so far, with no network."""
        script = 'mkdir -p "$0/dev" "$0/proc"; mount --rbind /dev "$0/dev"; mount -t proc proc "$0/proc"; exec chroot "$0" "$@"'  # noqa: E501
        path = "/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin:/busybox"
        return run("unshare", "-mnpf", "sh", "-ec", script, self.path, *command, env={"PATH": path, "HOME": "/root"})

    def _apt(self, *arguments: str, cwd: Path | None = None) -> str:
        """As if nothing were installed, and with an index cache, which saves seconds a call."""
        options = {
            "Dir::State::status": "/dev/null",
            "Dir::Cache::pkgcache": self._debs / "index.bin",
            "Dir::Cache::srcpkgcache": self._debs / "sources.bin",
            "APT::Sandbox::User": "root",
        }
        return run("apt-get", *(f"-o{key}={value}" for key, value in options.items()), *arguments, cwd=cwd or self.path)

    def _vacate(self, name: str) -> Path:
        path = self / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)
        return path
