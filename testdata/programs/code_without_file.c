// Runs code that no file holds. Each version of it calls `first` or `second`: 10 and 20 times.
//   patched   rewrites its own text between two mprotect calls, as XRay does
//   sealed    fills anonymous memory and then makes it read-only
//   jitdump   fills writable memory and logs the code as `jitted`
//   unseen    fills writable memory and tells nobody
// It also calls into the vdso.
#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

enum { PAGE = 4096, RX = PROT_READ | PROT_EXEC, RW = PROT_READ | PROT_WRITE };

static volatile unsigned sink;
__attribute__((noipa)) void first(void) { sink += 1; }
__attribute__((noipa)) void second(void) { sink += 2; }

extern unsigned char sled[];
__asm__(".text; .p2align 12; .type sled, @function; sled: ret; .fill 63, 1, 0xcc;"
        ".size sled, 64; .p2align 12");

// push rax; call [rip+2]; pop rax; ret; and the address of the callee, which is not code.
// The versions differ in a leading nop, so that one cannot be decoded as the other.
static size_t emit(unsigned char *code, void (*callee)(void)) {
    static const unsigned char body[] = {0x50, 0xff, 0x15, 2, 0, 0, 0, 0x58, 0xc3};
    size_t nops = callee == second;
    memset(code, 0x90, nops);
    memcpy(code + nops, body, sizeof body);
    memcpy(code + nops + sizeof body, &callee, sizeof callee);
    return nops + sizeof body + sizeof callee;
}

static uint64_t now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000ull + time.tv_nsec;
}

static int open_jitdump(void) {
    char name[32];
    sprintf(name, "jit-%d.dump", getpid());
    int fd = open(name, O_RDWR | O_CREAT | O_TRUNC, 0600);
    uint32_t header[10] = {0x4a695444, 1, sizeof header, 62, 0, getpid()};
    write(fd, header, sizeof header);
    mmap(0, PAGE, RX, MAP_PRIVATE, fd, 0);
    return fd;
}

static void log_load(int fd, unsigned char *code, size_t size, uint64_t index) {
    static const char name[] = "jitted";
    uint64_t pid = getpid(), address = (uintptr_t)code, total = 56 + sizeof name + size;
    uint64_t load[7] = {total << 32, now(), pid << 32 | pid, address, address, size, index};
    write(fd, load, sizeof load);
    write(fd, name, sizeof name);
    write(fd, code, size);
}

int main(int argc, char **argv) {
    char mode = argc > 1 ? argv[1][0] : 'p';
    int jitdump = mode == 'j' ? open_jitdump() : -1;
    int protection = mode == 's' ? RW : RW | RX;
    unsigned char *code =
        mode == 'p' ? sled : mmap(0, PAGE, protection, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    for (int version = 1; version <= 2; version++) {
        if (mode == 'p' || mode == 's')
            mprotect(code, PAGE, protection);
        size_t size = emit(code, version == 1 ? first : second);
        if (mode == 'p' || mode == 's')
            mprotect(code, PAGE, RX);
        if (mode == 'j')
            log_load(jitdump, code, size, version);
        for (int i = 0; i < 10 * version; i++)
            ((void (*)(void))code)();
        // The hardware recorder copies code while the program runs on.
        usleep(400000);
    }
    return now() == 0;
}
