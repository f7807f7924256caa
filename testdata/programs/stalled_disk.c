// For LD_PRELOAD into a recorder: while a file named `stall` exists, writing to a file that has
// passed 32 KiB blocks, as on a disk that has stopped answering.
#define _GNU_SOURCE
#include <stdlib.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

__attribute__((constructor)) static void spare_the_program(void) { unsetenv("LD_PRELOAD"); }

static void stall(int fd) {
    struct stat file;
    if (fstat(fd, &file) == 0 && S_ISREG(file.st_mode) && file.st_size > 32768)
        while (access("stall", F_OK) == 0)
            usleep(20000);
}

ssize_t write(int fd, const void *bytes, size_t size) {
    stall(fd);
    return syscall(SYS_write, fd, bytes, size);
}

ssize_t pwrite64(int fd, const void *bytes, size_t size, off64_t offset) {
    stall(fd);
    return syscall(SYS_pwrite64, fd, bytes, size, offset);
}
