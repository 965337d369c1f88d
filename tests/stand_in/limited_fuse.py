"""A FUSE file system over a directory, with one limitation of network and object storage.

Usage: limited_fuse.py LIMITATION SOURCE MOUNT_POINT. It needs Debian's Python and python3-fusepy.

no-rename        refuses to rename a directory, as Mountpoint for S3 does
rename-limit     refuses to rename a directory that has files, as gcsfuse does on a flat bucket
copying-rename   renames a directory by copying it, and then deleting the original
no-change-time   renames properly, and reports the current time as each change time
"""

import errno
import os
import shutil
import sys
import time

import fusepy

LIMITATION, SOURCE, MOUNT_POINT = sys.argv[1:]


class LimitedFileSystem(fusepy.Operations):
    use_ns = True
    mkdir, rmdir, unlink, chmod = map(staticmethod, (os.mkdir, os.rmdir, os.unlink, os.chmod))
    open = staticmethod(os.open)

    def __call__(self, operation, path, *args):
        return super().__call__(operation, SOURCE + path, *args)

    def getattr(self, path, fd=None):
        status = os.lstat(path)
        fields = {f"st_{name}" for name in ("mode", "nlink", "size", "uid", "gid")}
        times = {name: getattr(status, f"{name}_ns") for name in ("st_mtime", "st_ctime")}
        if LIMITATION == "no-change-time":
            times["st_ctime"] = time.time_ns()
        return {name: getattr(status, name) for name in fields} | times

    def readdir(self, path, fd):
        return os.listdir(path)

    def create(self, path, mode):
        return os.open(path, os.O_RDWR | os.O_CREAT, mode)

    def read(self, path, size, offset, fd):
        return os.pread(fd, size, offset)

    def write(self, path, data, offset, fd):
        return os.pwrite(fd, data, offset)

    def release(self, path, fd):
        os.close(fd)

    def rename(self, path, target):
        if not os.path.isdir(path) or LIMITATION == "no-change-time":
            os.rename(path, SOURCE + target)
        elif LIMITATION == "no-rename":
            raise fusepy.FuseOSError(errno.ENOSYS)
        elif LIMITATION == "rename-limit" and os.listdir(path):
            raise fusepy.FuseOSError(errno.EMFILE)
        else:
            shutil.copytree(path, SOURCE + target)
            shutil.rmtree(path)


fusepy.FUSE(LimitedFileSystem(), MOUNT_POINT, foreground=True, nothreads=True)
