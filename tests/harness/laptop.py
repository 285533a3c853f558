"""A user's own computer, played by a compute node, which reaches the login node through a real sshd."""

import contextlib
import shlex
import subprocess
from collections.abc import Iterator

from tests.harness.cluster import Cluster
from tests.harness.lab import Word
from tests.harness.waiting import eventually

NODE, SSH_PORT = "n2", 2222


class Laptop:
    def __init__(self, cluster: Cluster, exits: contextlib.ExitStack) -> None:
        """The sshd is the user's own, and ends with `exits`."""
        self._cluster, key = cluster, cluster.home / "ssh-key"
        cluster.run("sh", "-ec", 'rm -f "$0"; ssh-keygen -q -t ed25519 -N "" -f "$0"', key)
        server = f"Port {SSH_PORT}\nHostKey {key}\nAuthorizedKeysFile {key}.pub\nPidFile none\nStrictModes no\n"
        server += "PasswordAuthentication no\nKbdInteractiveAuthentication no\nSubsystem sftp internal-sftp\n"
        known = cluster.put("known_hosts", f"[login]:{SSH_PORT} {cluster.lab.outside(f'{key}.pub').read_text()}")
        client = f"Port {SSH_PORT}\nIdentityFile {key}\nUserKnownHostsFile {known}\nBatchMode yes\n"
        self._config = cluster.put("ssh_config", client + "ExitOnForwardFailure yes\n")
        exits.enter_context(cluster.spawn("/usr/sbin/sshd", "-D", "-f", cluster.put("sshd_config", server)))
        eventually(lambda: self._listens("login", "login", SSH_PORT), what="sshd")

    def run(self, *command: Word, **options: object) -> subprocess.CompletedProcess[str]:
        """It has none of the cluster's variables."""
        return self._cluster.lab.run(*command, node=NODE, **options)

    def words(self, line: str) -> list[Word]:
        """An ssh or scp command as hpk prints it, with the user's ssh configuration."""
        program, *arguments = shlex.split(line)
        return [program, "-F", self._config, *arguments]

    @contextlib.contextmanager
    def tunnel(self, line: str) -> Iterator[None]:
        words = self.words(line)
        port = int(str(words[words.index("-L") + 1]).partition(":")[0])
        with self._cluster.lab.spawn(*words, node=NODE, stderr=subprocess.DEVNULL):
            eventually(lambda: self._listens(NODE, "127.0.0.1", port), what=line)
            yield

    def _listens(self, node: str, host: str, port: int) -> bool:
        with self._cluster.lab.socket(node) as probe:
            return probe.connect_ex((self._cluster.lab.address(host), port)) == 0
