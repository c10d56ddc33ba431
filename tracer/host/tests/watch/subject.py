"""Plants the behaviours named on the command line, and prints what its own stopwatch measured of each."""

import contextlib
import ctypes
import json
import mmap
import os
import random
import resource
import select
import signal
import socket
import struct
import subprocess
import sys
import threading
import time

LONG, SHORT = 0.02, 0.0003
LIBC = ctypes.CDLL(None, use_errno=True)


def clocks():
    with open("/proc/thread-self/schedstat") as file:
        queued = int(file.read().split()[1])
    return time.monotonic_ns(), time.thread_time_ns(), queued


@contextlib.contextmanager
def stopwatch(name, **facts):
    start, cpu, queued = clocks()
    yield facts
    end, cpu_after, queued_after = clocks()
    facts |= {"name": name, "pid": os.getpid(), "tid": threading.get_native_id(), "start": start, "end": end}
    print(json.dumps(facts | {"cpu": cpu_after - cpu, "queued": queued_after - queued}), flush=True)


def repeat(name, action, seconds=0.6, **facts):
    with stopwatch(name, calls=0, **facts) as facts:
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            action()
            facts["calls"] += 1


@contextlib.contextmanager
def child(work):
    pid = os.fork()
    if pid == 0:
        try:
            work()
        finally:
            os._exit(0)
    try:
        yield pid
    finally:
        os.kill(pid, 9)
        os.waitpid(pid, 0)


def spin_forever():
    while True:
        pass


def answer(connection):
    """Echoes each request after the delay that it names."""
    while request := connection.recv(8):
        time.sleep(struct.unpack("d", request)[0])
        connection.send(request)


def ask(connection, delay, wait=lambda: None):
    connection.send(struct.pack("d", delay))
    wait()
    connection.recv(4096)


def sleeps():
    repeat("sleep", lambda: time.sleep(LONG))
    repeat("short sleep", lambda: time.sleep(SHORT))
    repeat("empty select", lambda: select.select([], [], [], LONG))


def network():
    with socket.create_server(("127.0.0.1", 0)) as server, child(lambda: answer(server.accept()[0])):
        client = socket.create_connection(server.getsockname())
        facts = {"resource": "{}:{}".format(*server.getsockname())}
        # As in an event loop, which also watches a pipe of its own.
        watched = [os.pipe()[0], os.dup2(client.fileno(), 130), os.pipe()[0]]
        poll, epoll = select.poll(), select.epoll()
        for descriptor in watched:
            poll.register(descriptor, select.POLLIN)
            epoll.register(descriptor, select.EPOLLIN)
        repeat("recv", lambda: ask(client, LONG), bytes=4096, **facts)
        repeat("poll", lambda: ask(client, LONG, poll.poll), **facts)
        repeat("select", lambda: ask(client, LONG, lambda: select.select(watched, [], [])), **facts)
        repeat("epoll", lambda: ask(client, LONG, epoll.poll), **facts)
        client.settimeout(60)
        repeat("short poll", lambda: ask(client, SHORT))


def network6():
    address = "::ffff:127.0.0.1"
    server = socket.create_server((address, 0), family=socket.AF_INET6, dualstack_ipv6=True)
    with server, child(lambda: answer(server.accept()[0])):
        port = server.getsockname()[1]
        client = socket.create_connection((address, port))
        repeat("IPv6 socket", lambda: ask(client, LONG), resource=f"127.0.0.1:{port}")


def other_waits():
    timer = signal.ITIMER_REAL
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGALRM])
    repeat("sleep", lambda: time.sleep(LONG), 0.3)
    signal.setitimer(timer, LONG, LONG)
    repeat("signal", lambda: signal.sigwait([signal.SIGALRM]))
    signal.setitimer(timer, 0)


def pipes():
    def feed(descriptor):
        while True:
            time.sleep(LONG)
            os.write(descriptor, b"x")

    near, far = socket.socketpair()
    with child(lambda: answer(far)) as pid:
        repeat("local socket", lambda: ask(near, LONG), waker=pid)
    reader, writer = os.pipe()
    with child(lambda: feed(writer)) as pid:
        repeat("pipe", lambda: os.read(reader, 99), waker=pid)
    os.mkfifo("fifo")
    fifo = os.open("fifo", os.O_RDWR)
    with child(lambda: feed(fifo)) as pid:
        repeat("named pipe", lambda: os.read(fifo, 99), waker=pid)


def locks():
    def release():
        while True:
            time.sleep(delay)
            if lock.locked():
                lock.release()

    lock, delay = threading.Lock(), LONG
    thread = threading.Thread(target=release, daemon=True)
    thread.start()
    repeat("lock", lock.acquire, waker=thread.native_id)
    delay = SHORT
    repeat("short lock", lock.acquire)
    delay = 3600


def stored_file(name, size):
    """Its path and its mount. None of it is in the page cache."""
    path = os.path.abspath(name)
    with open(path, "wb") as file:
        file.write(os.urandom(size))
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    mount = os.path.dirname(path)
    while not os.path.ismount(mount):
        mount = os.path.dirname(mount)
    return {"resource": path, "mount": mount}


def read_from_disk(path, piece):
    descriptor = os.open(path, os.O_RDONLY)
    offset = random.randrange(os.path.getsize(path) // piece) * piece
    os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_RANDOM)
    os.pread(descriptor, piece, offset)
    os.posix_fadvise(descriptor, offset, piece, os.POSIX_FADV_DONTNEED)
    os.close(descriptor)


def fault_from_disk(path):
    with open(path, "rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        with mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as pages:
            pages.madvise(mmap.MADV_RANDOM)
            sum(pages[:: 64 << 10])


def storage():
    file = stored_file("data; set", 32 << 20)
    # The probe that names faults is attached once it has seen some, which takes over a second under qemu.
    repeat("first faults", lambda: fault_from_disk(file["resource"]), 2.5)
    repeat("major faults", lambda: fault_from_disk(file["resource"]), 1.5, brief=True, **file)
    repeat("read", lambda: read_from_disk(file["resource"], 512 << 10), 1.5, **file)


def busy_reader():
    """Reads one file, faults on it, then reads another. A child makes the job busy, so samples are few."""
    first, second = stored_file("first", 8 << 20), stored_file("second", 8 << 20)
    with child(spin_forever):
        repeat("first", lambda: read_from_disk(first["resource"], 256 << 10), 0.5)
        repeat("faults", lambda: fault_from_disk(first["resource"]), 0.5)
        repeat("second", lambda: read_from_disk(second["resource"], 256 << 10), 3, **second)


def serve_slow_files(device):
    """A FUSE file system in which every name is a file of zeros, and every answer is late."""
    lookup, forget, getattr_, open_, read, write, flush, init = 1, 2, 3, 14, 15, 16, 25, 26
    release, interrupt, batch_forget = 18, 36, 42

    def attributes(node):
        mode = 0o040755 if node == 1 else 0o100644
        return struct.pack("6Q10I", node, 1 << 20, 0, 0, 0, 0, 0, 0, 0, mode, 1, 0, 0, 0, 4096, 0)

    while request := os.read(device, 1 << 20):
        _, opcode, unique, node = struct.unpack_from("IIQQ", request)
        if opcode in (forget, interrupt, batch_forget):
            continue
        # Files that are opened to be written skip the page cache.
        is_direct = opcode == open_ and request[40] & os.O_ACCMODE != os.O_RDONLY
        reply = {
            init: struct.pack("4I2HI40x", 7, 31, 0, 0, 0, 0, 4096),
            lookup: struct.pack("Q32x", 2) + attributes(2),
            getattr_: bytes(16) + attributes(node),
            open_: struct.pack("QII", 0, is_direct, 0),
            read: bytes(4096),
            write: struct.pack("II", 4096, 0),
            flush: b"",
            release: b"",
        }.get(opcode)
        time.sleep(LONG)
        error = -38 if reply is None else 0
        os.write(device, struct.pack("IiQ", 16 + len(reply or b""), error, unique) + (reply or b""))


def fuse():
    new_mounts, private_tree = 0x20000, 0x44000
    assert LIBC.unshare(new_mounts) == 0 and LIBC.mount(None, b"/", None, private_tree, None) == 0
    mount = os.path.abspath("slow mount")
    os.mkdir(mount)
    device = os.open("/dev/fuse", os.O_RDWR)
    options = f"fd={device},rootmode=40000,user_id=0,group_id=0"
    assert LIBC.mount(b"slow", mount.encode(), b"fuse", 0, options.encode()) == 0
    local = os.open(stored_file("local", 4096)["resource"], os.O_RDONLY)
    os.read(local, 4096)
    with child(lambda: serve_slow_files(device)):
        os.close(device)
        path = f"{mount}/shard"
        direct, cached = os.open(path, os.O_RDWR), os.open(path, os.O_RDONLY)
        named = {"resource": path, "mount": mount}
        sink = os.open(os.devnull, os.O_WRONLY)

        def copy_in():
            os.lseek(direct, 0, os.SEEK_SET)
            os.sendfile(direct, local, 0, 4096)

        def copy():
            start, end = (ctypes.byref(ctypes.c_long(offset)) for offset in (0, 8192))
            assert LIBC.copy_file_range(direct, start, direct, end, 4096, 0) == 4096

        def fault():
            with mmap.mmap(cached, 4096, prot=mmap.PROT_READ) as page:
                page.madvise(mmap.MADV_RANDOM)
                os.posix_fadvise(cached, 0, 0, os.POSIX_FADV_DONTNEED)
                with stopwatch("fuse fault"):
                    page[0]

        def copy_out():
            os.posix_fadvise(cached, 0, 0, os.POSIX_FADV_DONTNEED)
            os.sendfile(sink, direct, 0, 4096)

        def populate():
            os.posix_fadvise(cached, 0, 0, os.POSIX_FADV_DONTNEED)
            address = LIBC.mmap(None, 4096, mmap.PROT_READ, mmap.MAP_SHARED | mmap.MAP_POPULATE, cached, 0)
            assert LIBC.munmap(ctypes.c_void_p(address), 4096) == 0

        LIBC.mmap.restype = ctypes.c_void_p
        fault()
        repeat("fuse read", lambda: os.pread(direct, 4096, 0), 0.4, bytes=4096, **named)
        repeat("fuse stat", lambda: os.stat(path), 0.4, resource=path)
        repeat("fuse close", lambda: os.close(os.dup(direct)), 0.4)
        repeat("fuse sendfile from", copy_out, 0.4, **named)
        repeat("fuse sendfile to", copy_in, 0.4, **named)
        repeat("fuse copy", copy, 0.4, **named)
        repeat("fuse mmap", populate, 0.4, **named)


def slow_peer():
    """Sends a file to a peer that hardly reads, and lingers in close for one that does not read at all."""

    def read_slowly():
        connection = server.accept()[0]
        while connection.recv(1 << 16):
            time.sleep(LONG)

    def connect():
        client = socket.create_connection(server.getsockname())
        client.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 16)
        return client

    file = os.open(stored_file("local", 1 << 20)["resource"], os.O_RDONLY)
    os.read(file, 1 << 20)
    with socket.create_server(("127.0.0.1", 0)) as server, child(read_slowly):
        client = connect()
        peer = "{}:{}".format(*server.getsockname())
        repeat("sendfile", lambda: os.sendfile(client.fileno(), file, 0, 1 << 18), resource=peer)
        unread = connect()
        with contextlib.suppress(BlockingIOError):
            while True:
                unread.send(bytes(1 << 16), socket.MSG_DONTWAIT)
        unread.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 1))
        with stopwatch("linger"):
            unread.close()


def starved():
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {max(allowed)})
    with child(spin_forever), child(spin_forever), child(spin_forever):
        repeat("starved", lambda: None, 1.5)
        # A batch thread does not preempt when it wakes, so it queues.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        repeat("queued", lambda: time.sleep(0.004), 1.5)
        os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))
    os.sched_setaffinity(0, allowed)


def interrupted():
    """Timers that end these sleeps land on threads of the job, in user code and in syscalls."""

    def read_zeros():
        with open("/dev/zero", "rb", buffering=0) as zeros:
            while zeros.read(1 << 20):
                pass

    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    with child(spin_forever), child(read_zeros):
        repeat("interrupted", lambda: time.sleep(0.002), waker=0)


def spin():
    repeat("spin", lambda: None, 1.0)


def large_write():
    def drain():
        while True:
            time.sleep(0.002)
            os.read(reader, 1 << 16)

    reader, writer = os.pipe()
    with child(drain):
        data = bytes(1 << 20)
        repeat("large write", lambda: os.write(writer, data), 0.2, bytes=len(data))


def family():
    """A named thread, a grandchild that is not Python, and an exec from a thread that is not the leader."""

    def become_sleep():
        LIBC.prctl(15, b"odd ) name")
        repeat("named thread", lambda: time.sleep(LONG), 0.3)
        os.execv("/bin/sleep", ["sleep", "0.5"])

    with stopwatch("grandchild") as facts:
        shell = subprocess.Popen(["sh", "-c", "sleep 0.3 & echo $!; wait"], stdout=subprocess.PIPE)
        facts |= {"child": shell.pid, "grandchild": int(shell.communicate()[0])}
    threading.Thread(target=become_sleep).start()
    time.sleep(60)


def crowd():
    threading.stack_size(1 << 16)
    with stopwatch("crowd", threads=2000, children=300) as facts:
        releases = [threading.Event() for _ in range(facts["threads"])]
        threads = [threading.Thread(target=release.wait) for release in releases]
        for thread in threads:
            thread.start()
        for release, thread in zip(releases, threads):
            release.set()
            thread.join()
        for _ in range(facts["children"]):
            os.waitpid(os.posix_spawn("/bin/true", ["true"], {}), 0)


def flood():
    def echo():
        while True:
            os.write(back, os.read(there, 1))

    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    (there, out), (home, back) = os.pipe(), os.pipe()
    with stopwatch("flood") as facts:
        with child(echo):
            for _ in range(150_000):
                os.write(out, b"x")
                os.read(home, 1)
        used = [resource.getrusage(who) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)]
        facts["blocks"] = sum(usage.ru_nvcsw for usage in used)
        facts["preemptions"] = sum(usage.ru_nivcsw for usage in used)


def idlers():
    """Leaves one thread asleep and one process spinning until the test says to go on."""
    thread = threading.Thread(target=time.sleep, args=[3600], daemon=True)
    thread.start()
    with child(spin_forever) as pid:
        with stopwatch("idlers", sleeper=thread.native_id, spinner=pid):
            pass
        pause()


def pause():
    sys.stdin.readline()


for plant in sys.argv[1:]:
    globals()[plant]()
