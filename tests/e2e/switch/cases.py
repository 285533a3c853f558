"""What programs expect of TCP sockets. Usage: cases.py CASE server|client, in rig.py.

Each case runs with the fast path and without it, so what it expects is what the kernel does.
"""

import contextlib
import ctypes
import errno
import os
import resource
import select
import signal
import socket
import struct
import sys
import threading
import time
from pathlib import Path
from socket import AF_INET, AF_INET6, IPPROTO_TCP, SOL_SOCKET

NODE, SERVER, CLIENT, SERVICE, PORT = "192.0.2.1", "10.244.0.2", "10.244.0.3", "10.96.0.20", 8080
SWITCHED = bool(os.environ.get("SWITCHED"))
libc = ctypes.CDLL(None, use_errno=True)
CASES = []


def case(function):
    CASES.append(function.__name__)
    return function


def tell(value="go"):
    os.write(int(os.environ["PARTNER"]), str(value).encode().ljust(64))


def hear():
    word = os.read(int(os.environ["PARTNER"]), 64).decode().strip()
    assert word, "the other end has failed"
    return word


def listen(port=PORT, family=AF_INET, backlog=128, options=()):
    sock = socket.socket(family)
    for option in ((SOL_SOCKET, socket.SO_REUSEADDR, 1), *options):
        sock.setsockopt(*option)
    sock.bind(("", port))
    sock.listen(backlog)
    tell()
    return sock


def dial(address=(SERVER, PORT), sock=None):
    sock = sock or socket.socket()
    sock.connect(address)
    return sock


def is_switched(sock):
    with socket.socket() as fresh:
        return sock.getsockopt(SOL_SOCKET, 71, 8) != fresh.getsockopt(SOL_SOCKET, 71, 8)  # SO_NETNS_COOKIE


def greet(sock, switched=SWITCHED):
    assert is_switched(sock) == switched
    sock.sendall(b"hello")
    assert sock.recv(5) == b"hello"
    return sock


def serve_one(port=PORT, switched=SWITCHED):
    greet(listen(port).accept()[0], switched)


@contextlib.contextmanager
def fails(*codes):
    try:
        yield
    except OSError as error:
        assert error.errno in codes, error
    else:
        raise AssertionError("it did not fail")


@case
def addresses(server):
    if server:
        sock, peer = listen().accept()
        assert (sock.getsockname(), sock.getpeername()) == ((SERVER, PORT), peer)
        assert str(peer) == hear()
    else:
        hear()
        sock = dial()
        assert (sock.getsockname()[0], sock.getpeername()) == (CLIENT, (SERVER, PORT))
        tell(sock.getsockname())
    assert os.get_blocking(sock.fileno()) and not os.get_inheritable(sock.fileno())
    buffer, size = ctypes.create_string_buffer(b"x" * 15), ctypes.c_int(4)
    assert libc.getpeername(sock.fileno(), buffer, ctypes.byref(size)) == 0
    assert (size.value, buffer.raw[4:8]) == (16, b"xxxx")
    assert (libc.getsockname(sock.fileno(), buffer, None), ctypes.get_errno()) == (-1, errno.EFAULT)
    greet(sock)


@case
def dual_stack(server):
    if server:
        listener = listen(family=AF_INET6, options=[(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)])
        for _ in range(2):
            sock, peer = listener.accept()
            assert (peer[0], sock.getsockname()) == (f"::ffff:{CLIENT}", (f"::ffff:{SERVER}", PORT, 0, 0))
            greet(sock).setsockopt(socket.IPPROTO_IPV6, socket.IPV6_TCLASS, 16)
        return
    hear()
    greet(dial())
    sock = socket.socket(AF_INET6)
    sock.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_TCLASS, 32)
    greet(dial((f"::ffff:{SERVER}", PORT), sock))
    assert sock.getpeername() == (f"::ffff:{SERVER}", PORT, 0, 0)
    assert sock.getsockopt(socket.IPPROTO_IPV6, socket.IPV6_TCLASS) == 32


@case
def refused(server):
    if server:
        listen().close()
        with socket.create_server(("127.0.0.1", PORT + 1)), socket.create_server(("::", PORT + 2), family=AF_INET6):
            tell()
            hear()
        return
    hear(), hear()
    for port in range(PORT, PORT + 4):
        with fails(errno.ECONNREFUSED):
            dial((SERVER, port))
    sock = socket.socket()
    sock.setblocking(False)
    assert sock.connect_ex((SERVER, PORT)) == errno.EINPROGRESS
    select.select([], [sock], [])
    assert sock.connect_ex((SERVER, PORT)) == errno.ECONNREFUSED
    tell()


@case
def policy_leaves_denied_connections_to_the_overlay(server):
    for port, switched in ((7001, False), (7002, False), (7003, SWITCHED)):
        if server:
            serve_one(port, switched)
        else:
            hear()
            greet(dial((SERVER, port)), switched)


@case
def non_blocking_connect_with_epoll_first(server):
    if server:
        return serve_one()
    hear()
    sock, polls = socket.socket(), [select.epoll(), select.epoll()]
    sock.setblocking(False)
    for poll in polls:
        poll.register(sock, select.EPOLLIN | select.EPOLLOUT | select.EPOLLET)
    assert sock.connect_ex((SERVER, PORT)) == errno.EINPROGRESS
    for poll in polls:
        ((fd, events),) = poll.poll()
        assert (fd, events & ~select.EPOLLIN) == (sock.fileno(), select.EPOLLOUT)
        poll.modify(sock, select.EPOLLIN)
    assert not os.get_blocking(sock.fileno()) and sock.getsockopt(SOL_SOCKET, socket.SO_ERROR) == 0
    assert [sock.connect_ex((SERVER, PORT)) for _ in range(2)] == [0, errno.EISCONN]
    assert polls[0].poll() == [(sock.fileno(), select.EPOLLIN)]
    return greet(sock)


@case
def dup_before_connect(server):
    if server:
        return serve_one(switched=False)
    hear()
    sock = socket.socket()
    copy = sock.dup()
    dial(sock=sock).close()
    return greet(copy, False)


@case
def fork_before_connect(server):
    if server:
        return serve_one(switched=False)
    hear()
    sock = socket.socket()
    if not (child := os.fork()):
        dial(sock=sock)
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
    return greet(sock, False)


@case
def dup_and_fork_after_connect(server):
    if server:
        return serve_one()
    hear()
    sock = socket.socket()
    sock.bind((CLIENT, 4321))
    sock.set_inheritable(True)
    copy = dial(sock=sock).dup()
    assert sock.get_inheritable()
    sock.close()
    if child := os.fork():
        assert os.waitpid(child, 0)[1] == 0
    else:
        assert greet(copy).getsockname() == (CLIENT, 4321)
    return None


@case
def options_are_kept(server):
    options = [
        (SOL_SOCKET, socket.SO_KEEPALIVE, struct.pack("i", 1)),
        (SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 7)),
        (SOL_SOCKET, socket.SO_SNDTIMEO, struct.pack("ll", 90, 0)),
        (IPPROTO_TCP, socket.TCP_NODELAY, struct.pack("i", 1)),
        (IPPROTO_TCP, socket.TCP_KEEPIDLE, struct.pack("i", 77)),
        (IPPROTO_TCP, socket.TCP_USER_TIMEOUT, struct.pack("i", 99000)),
        (socket.IPPROTO_IP, socket.IP_TOS, struct.pack("i", 16)),
    ]
    buffers = [(SOL_SOCKET, name, 40000) for name in (socket.SO_SNDBUF, socket.SO_RCVBUF)]
    if server:
        sock = listen(options=[*options, *buffers, (IPPROTO_TCP, socket.TCP_DEFER_ACCEPT, 100)]).accept()[0]
    else:
        hear()
        sock = socket.socket()
        for option in options + buffers:
            sock.setsockopt(*option)
        dial(sock=sock)
    assert [(level, name, sock.getsockopt(level, name, 16)) for level, name, _ in options] == options
    assert [sock.getsockopt(level, name) for level, name, _ in buffers] == [80000, 80000]
    greet(sock)


@case
def accept_times_out_or_would_block(server):
    if not server:
        return hear(), hear(), greet(dial())
    listener = listen(options=[(SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", 0, 50000))])
    began = time.monotonic()
    with fails(errno.EAGAIN):
        listener.accept()
    assert time.monotonic() - began >= 0.04
    listener.setblocking(False)
    with fails(errno.EAGAIN):
        listener.accept()
    with fails(errno.EINVAL):
        socket.socket().accept()
    listener.setsockopt(SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", 0, 0))  # The connection would inherit it.
    tell()
    select.select([listener], [], [])
    fd = libc.accept4(listener.fileno(), None, None, socket.SOCK_NONBLOCK)
    assert os.get_inheritable(fd) and not os.get_blocking(fd)
    os.set_blocking(fd, True)
    return greet(socket.socket(fileno=fd))


@case
def signals_and_shutdown_end_a_blocked_accept(server):
    if not server:
        return hear(), hear(), greet(dial())
    listener = listen()
    signal.signal(signal.SIGHUP, lambda *_: None)
    stop = threading.Event()

    def hang_up():
        while not stop.wait(0.01):
            signal.pthread_kill(threading.main_thread().ident, signal.SIGHUP)

    threading.Thread(target=hang_up, daemon=True).start()
    assert (libc.accept(listener.fileno(), None, None), ctypes.get_errno()) == (-1, errno.EINTR)
    signal.siginterrupt(signal.SIGHUP, False)
    threading.Timer(0.1, tell).start()
    greet(socket.socket(fileno=libc.accept(listener.fileno(), None, None)))
    stop.set()
    threading.Timer(0.05, listener.shutdown, [socket.SHUT_RD]).start()
    with fails(errno.EINVAL):
        listener.accept()
    return None


@case
def killed_server_frees_its_port_at_once(server):
    if not server:
        return hear(), hear(), greet(dial())
    listener = listen()
    if not (child := os.fork()):
        listener.accept()
    listener.close()
    while not Path(f"/proc/{child}/syscall").read_text().startswith("288 "):  # accept4
        time.sleep(0.01)
    socket.socket().getsockname()  # the agent takes calls in order
    os.kill(child, signal.SIGKILL)
    os.waitpid(child, 0)
    return serve_one()


@case
def backlog_holds_connections_in_order(server):
    if server:
        listener = listen(backlog=3)
        hear()
        for number in range(4):
            assert listener.accept()[0].makefile("rb").read() == b"%d" % number
        return tell()
    hear()
    for number in range(4):
        with dial() as sock:
            assert is_switched(sock) == SWITCHED
            sock.send(b"%d" % number)
    with socket.socket() as extra:
        extra.setblocking(False)
        extra.connect_ex((SERVER, PORT))
        assert not select.select([], [extra], [], 0.2)[1]
    return tell(), hear()


@case
def closing_a_listener_resets_its_queue(server):
    if server:
        with listen():
            return hear()
    hear()
    sock = dial()
    tell()
    with fails(errno.ECONNRESET):
        sock.recv(1)
    with fails(errno.ENOTCONN):
        sock.getpeername()
    return None


@case
def reuseport_spreads_connections(server):
    if not server:
        return hear(), hear(), [greet(dial()) for _ in range(60)]
    listeners = [listen(options=[(SOL_SOCKET, socket.SO_REUSEPORT, 1)]) for _ in range(2)]
    used = set()
    for _ in range(60):
        (ready,) = select.select(listeners, [], [])[0]
        used.add(ready)
        greet(ready.accept()[0])
    assert len(used) == 2
    return None


@case
def threads_share_a_blocking_listener(server):
    if not server:
        return hear(), [greet(dial()) for _ in range(40)]
    listener, served = listen(), []
    threads = [threading.Thread(target=lambda: served.append(greet(listener.accept()[0]))) for _ in range(40)]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, threads))
    assert len(served) == 40
    return None


@case
def connection_outlasts_a_lack_of_descriptors(server):
    if not server:
        return hear(), greet(dial())
    listener, limits = listen(), resource.getrlimit(resource.RLIMIT_NOFILE)
    select.select([listener], [], [])
    resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
    with fails(errno.EMFILE):
        listener.accept()
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    sock, peer = listener.accept()
    assert peer[0] == CLIENT
    return greet(sock)


@case
def disconnected_socket_is_the_pods_again(server):
    if server:
        sock = greet(listen().accept()[0])
        with fails(errno.ECONNRESET):
            sock.recv(1)
        return
    hear()
    sock = greet(dial())
    own = socket.create_server(("127.0.0.1", 0))
    assert sock.connect_ex(own.getsockname()) == errno.EISCONN
    with fails(errno.EINVAL):
        sock.listen()
    if SWITCHED:
        with fails(errno.EPERM):
            sock.setsockopt(SOL_SOCKET, socket.SO_BINDTODEVICE, b"lo")
    assert libc.connect(sock.fileno(), bytes(16), 16) == 0
    assert not is_switched(sock)
    sock.connect(own.getsockname())
    assert own.accept()[1] == sock.getsockname()


@case
def other_sockets_are_left_alone(server):
    if not server:
        return
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind("")
        listener.listen()
        dial(listener.getsockname(), socket.socket(socket.AF_UNIX)).send(b"x")
        assert listener.accept()[0].recv(1) == b"x"
    assert not is_switched(dial((CLIENT, PORT), socket.socket(type=socket.SOCK_DGRAM)))
    with socket.create_server(("", 0)) as listener:
        for ip in ("127.0.0.1", SERVER):
            assert dial((ip, listener.getsockname()[1])).getsockname() == listener.accept()[1]
    assert (libc.connect(0x7FFF, bytes(16), 16), ctypes.get_errno()) == (-1, errno.EBADF)
    assert (libc.connect(socket.socket().detach(), None, 16), ctypes.get_errno()) == (-1, errno.EFAULT)
    if SWITCHED:
        assert (libc.syscall(425, 1, bytes(120)), ctypes.get_errno()) == (-1, errno.ENOSYS)  # io_uring_setup


@case
def names_outlive_many_other_connections(server):
    listener = listen() if server else hear()
    first = listener.accept()[0] if server else dial()
    names = first.getsockname(), first.getpeername()
    for _ in range(1100):
        greet(listener.accept()[0] if server else dial()).close()
    assert (first.getsockname(), first.getpeername()) == names


@case
def guarded_process_stops_and_is_interrupted_as_usual(server):
    if server:
        with listen(backlog=0):
            return hear()

    def alarm(*_):
        signal.setitimer(signal.ITIMER_REAL, 0)
        raise TimeoutError(errno.ETIMEDOUT, "alarm")

    signal.signal(signal.SIGALRM, alarm)
    if not (child := os.fork()):
        os.kill(os.getpid(), signal.SIGSTOP)
        os.execvp("grep", ["grep", "-q", "TracerPid:.0", "/proc/self/status"])
    assert os.WIFSTOPPED(os.waitpid(child, os.WUNTRACED)[1])
    os.kill(child, signal.SIGCONT)
    assert os.waitpid(child, 0)[1] == 0
    hear()
    with dial(), fails(errno.ETIMEDOUT):
        signal.setitimer(signal.ITIMER_REAL, 0.2, 0.2)
        dial()  # blocks, since the backlog is full
    return tell()


@case
def fault_ends_a_guarded_first_process(server):
    if server:
        return
    assert libc.unshare(0x20000000) == 0  # CLONE_NEWPID
    if not (child := os.fork()):
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        signal.signal(signal.SIGALRM, lambda *_: None)
        ctypes.string_at(0)
    assert os.WTERMSIG(os.waitpid(child, 0)[1]) == signal.SIGSEGV


def stranger(server):
    """The client runs on the node, and talks to the server's agent itself."""
    if server:
        sock, peer = listen().accept()
        assert peer == (CLIENT, 4)
        greet(sock)
        return
    from hpk.podnet.handshake import COMMIT, FastPathChallenge

    agent = NODE, int(os.environ["SWITCH_PORT"])

    def ask(port, key=b"k" * 32, target=(SERVER, PORT), replay=None):
        sock = dial(agent)
        exchange = FastPathChallenge(key, agent, sock.recv(16))
        request = replay or exchange.request((CLIENT, port), target)
        sock.sendall(request)
        with contextlib.suppress(ConnectionResetError):
            return exchange.is_consent(sock.recv(16)) and (sock, request)
        return False

    hear()
    idle = [dial(agent) for _ in range(200)]
    for junk in (b"x", b"GET / HTTP/1.0\r\n\r\n", bytes(44), bytes(5000)):
        assert not ask(1, replay=junk)
    assert not ask(1, key=b"o" * 32)
    assert not ask(2, target=("10.244.0.9", PORT))
    abandoned, request = ask(3)
    abandoned.close()
    assert not ask(3, replay=request)
    for _ in range(20):
        with dial(agent) as hasty:
            hasty.setsockopt(SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            hasty.sendall(FastPathChallenge(b"k" * 32, agent, hasty.recv(16)).request((CLIENT, 3), (SERVER, PORT)))
    sock, _ = ask(4)
    sock.send(COMMIT)
    greet(sock, False)
    assert idle[0].makefile("rb").read()[16:] == b""  # pushed out by later ones


def through_a_service(server):
    if server:
        sock, peer = listen().accept()
        assert (sock.getsockname(), peer[0]) == ((SERVER, PORT), CLIENT)
    else:
        hear()
        sock = dial((SERVICE, 80))
        assert sock.getpeername() == (SERVICE, 80)
    greet(sock)


if __name__ == "__main__":
    globals()[sys.argv[1]](sys.argv[2] == "server")
