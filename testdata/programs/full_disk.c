// For LD_PRELOAD into the recorder: the disk is full once a file has 4 MiB, though it said that
// it had room.
#define _GNU_SOURCE
#include <errno.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { LIMIT = 4 << 20 };

__attribute__((constructor)) static void spare_the_program(void) { unsetenv("LD_PRELOAD"); }

ssize_t pwrite64(int fd, const void *bytes, size_t size, off64_t offset) {
    // Larger offsets are addresses in /proc/PID/mem.
    if (offset == LIMIT) {
        errno = ENOSPC;
        return -1;
    }
    if (offset < LIMIT && offset + size > LIMIT)
        size = LIMIT - offset;
    return syscall(SYS_pwrite64, fd, bytes, size, offset);
}
