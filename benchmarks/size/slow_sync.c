/* Preloaded into a process, this makes each of its syncs take SYNC_MS longer. */
#define _GNU_SOURCE
#include <errno.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

static int slowly(long call, int fd) {
    struct timespec left = {0, SYNC_MS * 1000000L};
    while (nanosleep(&left, &left) && errno == EINTR) {}
    return syscall(call, fd);
}

int fsync(int fd) { return slowly(SYS_fsync, fd); }
int fdatasync(int fd) { return slowly(SYS_fdatasync, fd); }
