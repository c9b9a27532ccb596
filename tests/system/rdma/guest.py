"""Runs a command in a qemu guest that has a soft-RoCE device and sees this host's files.

It needs no root, KVM, NIC or module of the host's. The guest has no network beyond itself.
"""

import platform
import re
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

HERE = Path(__file__).parent
KERNEL = HERE.parents[2] / "build" / "rdma-guest"
MODULES = ("virtio_pci", "9pnet_virtio", "9p", "dummy", "crc32_generic", "ib_uverbs", "rdma_rxe")
# By file, the Debian package that has it.
NEEDED = {
    "/usr/bin/apt-get": "apt",
    "/usr/bin/qemu-system-x86_64": "qemu-system-x86",
    "/sbin/depmod": "kmod",
    "/usr/bin/rdma": "iproute2",
    "/etc/libibverbs.d/rxe.driver": "ibverbs-providers",
}


class Unavailable(Exception):
    """This host cannot boot the guest."""


def run_in_guest(command, folder, timeout_s):
    """Boots the guest, runs the command in it, and returns everything that its console showed."""
    if platform.machine() != "x86_64":
        raise Unavailable("the RDMA guest runs the host's own programs, and is x86-64")
    if missing := [package for path, package in NEEDED.items() if not Path(path).exists()]:
        raise Unavailable(f"the RDMA guest needs Debian's {', '.join(missing)}")
    if not KERNEL.exists():
        _fetch_kernel()
    share = "local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap"
    qemu = [
        *("qemu-system-x86_64", "-accel", "tcg", "-cpu", "max,la57=off", "-smp", "2"),
        *("-m", "2048", "-nodefaults", "-display", "none", "-no-reboot", "-virtfs", share),
        *("-serial", f"file:{folder / 'console'}", "-kernel", KERNEL / "vmlinuz"),
        *("-initrd", _make_initrd(command, folder)),
        *("-append", "console=ttyS0 quiet panic=-1 mitigations=off cryptomgr.notests"),
    ]
    try:
        subprocess.run(qemu, check=True, timeout=timeout_s)
        ending = ""
    except subprocess.TimeoutExpired:
        ending = f"\nThe guest was still running after {timeout_s} s."
    return (folder / "console").read_text(errors="replace") + ending


def _fetch_kernel():
    """Saves Debian's kernel, its modules in loading order, and a shell. Installs nothing."""
    KERNEL.parent.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=KERNEL.parent) as work:

        def run(*command):
            return subprocess.check_output(command, cwd=work, text=True)

        try:
            depends = run("apt-cache", "depends", "linux-image-amd64")
            package, version = re.findall(r"Depends: (linux-image-(\S+))", depends)[0]
            run("apt-get", "download", "-qq", package, "busybox-static")
        except (subprocess.CalledProcessError, IndexError):
            raise Unavailable("Debian's kernel did not download; try 'apt-get update'") from None
        tree, kept = Path(work, "tree"), Path(work, "kept")
        for archive in Path(work).glob("*.deb"):
            run("dpkg", "-x", archive, tree)
        if not (tree / "lib").exists():  # From Debian 13 on.
            (tree / "lib").symlink_to("usr/lib")
        run("/sbin/depmod", "-b", tree, version)
        order = run("/sbin/modprobe", "-d", tree, "-S", version, "--show-depends", "-a", *MODULES)
        (kept / "root/modules").mkdir(parents=True)
        for number, path in enumerate(dict.fromkeys(re.findall(r"insmod (\S+)", order))):
            shutil.copy(path, kept / f"root/modules/{number:02}-{Path(path).name}")
        shutil.copy(next(tree.glob("**/bin/busybox")), kept / "root")
        shutil.copy(tree / f"boot/vmlinuz-{version}", kept / "vmlinuz")
        kept.rename(KERNEL)


def _make_initrd(command, folder):
    root = shutil.copytree(KERNEL / "root", folder / "root")
    shutil.copy(HERE / "init", root)
    (root / "command").write_text(shlex.join(map(str, command)))
    names = "\n".join(str(path.relative_to(root)) for path in sorted(root.rglob("*")))
    cpio = [root / "busybox", "cpio", "-o", "-H", "newc"]
    (folder / "initrd").write_bytes(subprocess.check_output(cpio, input=names.encode(), cwd=root))
    return folder / "initrd"
