// Code that is generated, patched and replaced. Versions differ only in how many instructions
// they have, so that decoding the wrong one gives a wrong count and no error.
#include "scenario.h"
#include <dlfcn.h>
#include <time.h>

enum { PAGE = 4096, RW = PROT_READ | PROT_WRITE, RX = PROT_READ | PROT_EXEC, RWX = RW | RX };

static unsigned char *allocate(size_t size, int protection) {
    return mmap(NULL, size, protection, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
}

// Eight bytes: a function that returns its own number of instructions, from 3 to 5.
static uint64_t version(int index) {
    static const char *nops[] = {"\x0f\x1f\x44\x00\x00", "\x66\x90\x0f\x1f\x00", "\x90\x90\x0f\x1f\x00"};
    unsigned char code[8] = {0xb0, 3 + index % 3, [7] = 0xc3}; // mov al, count; ...; ret
    uint64_t word;
    memcpy(code + 2, nops[index % 3], 5);
    memcpy(&word, code, 8);
    return word;
}

static int run(void *code) {
    int count = ((unsigned char (*)(void))code)();
    __atomic_add_fetch(&totals->generated_instructions, count, __ATOMIC_RELAXED);
    return count;
}

static void rewritten(void) {
    // It straddles two pages.
    unsigned char *code = allocate(2 * PAGE, RWX) + PAGE - 5;
    for (int i = 0; i < 200; i++) {
        uint64_t word = version(i / 2);
        memcpy(code, &word, 8);
        CHECK(run(code) == 3 + i / 2 % 3);
    }
}

static void write_xor_execute(void) {
    uint64_t *code = (uint64_t *)allocate(PAGE, RW);
    for (int i = 0; i < 100; i++) {
        *code = version(i);
        mprotect(code, PAGE, RX);
        CHECK(run(code) == 3 + i % 3);
        if (i % 2) mprotect(code, PAGE, RW);
        else mmap(code, PAGE, RW, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
    }
}

// The code is written through a descriptor, and never writable where it runs.
static void shared_file(void) {
    int file = memfd_create("code", 0);
    CHECK(ftruncate(file, PAGE) == 0);
    void *code = mmap(NULL, PAGE, RX, MAP_SHARED, file, 0);
    for (int i = 0; i < 20; i++) {
        CHECK(pwrite(file, &(uint64_t){version(i)}, 8, 0) == 8);
        CHECK(run(code) == 3 + i % 3);
    }
}

// A store changes the very next instruction.
static void self_modifying(void) {
    unsigned char *code = allocate(PAGE, RWX);
    memcpy(code, "\x48\x89\x3d\0\0\0\0", 7); // mov [rip], rdi
    memcpy(code + 7, &(uint64_t){version(0)}, 8);
    for (int i = 0; i < 30; i++) {
        int count = ((unsigned char (*)(uint64_t))code)(version(i));
        CHECK(count == 3 + i % 3);
        totals->generated_instructions += 1 + count;
    }
}

static volatile int is_done;

static void *run_until_done(void *code) {
    while (!is_done) run(code);
    return NULL;
}

// Other threads run the code while it changes, and make no system calls.
static void changed_under_threads(void) {
    // Only the target of a jump changes, so that no thread finds itself inside an instruction.
    volatile unsigned char *code = allocate(PAGE, RWX);
    memcpy((void *)code, "\xeb\x06", 2);
    for (int i = 0; i < 3; i++) {
        // One more for the jump.
        ((uint64_t *)code)[1 + i] = version(i) + 0x100;
    }
    pthread_t threads[] = {start(run_until_done, (void *)code), start(run_until_done, (void *)code)};
    for (int i = 0; i < 300; i++) {
        code[1] = 6 + 8 * (i % 3);
        run((void *)code);
        if (i % 4 == 0) usleep(50);
    }
    is_done = 1;
    for (int i = 0; i < 2; i++) pthread_join(threads[i], NULL);
}

static void forked(void) {
    uint64_t *code = (uint64_t *)allocate(PAGE, RWX);
    *code = version(0);
    run(code);
    pid_t child = fork();
    CHECK(run(code) == 3);
    *code = version(child ? 1 : 2);
    CHECK(run(code) == (child ? 4 : 5));
    if (!child) _exit(0);
    CHECK(status_of(child) == 0);
}

// Returns at once, or goes on into `mark` once its first byte is a nop.
void sled(void);
asm(".text; .balign 4096; sled: ret; jmp mark; .balign 4096");

static void patched_text(void) {
    for (int i = 0; i < 10; i++) {
        sled();
        mprotect(sled, PAGE, i % 4 < 2 ? RWX : RW);
        *(volatile unsigned char *)sled = i % 2 ? 0xc3 : 0x90;
        mprotect(sled, PAGE, RX);
    }
    mprotect(sled, PAGE, RW);
    *(volatile unsigned char *)sled = 0x90;
    mprotect(sled, PAGE, RX);
    sled();
    // This brings back the file's page.
    madvise(sled, PAGE, MADV_DONTNEED);
    sled();
    printf("%ld\n", totals->marks);
}

static void patched_through_proc(void) {
    sled();
    int memory = open("/proc/self/mem", O_RDWR);
    for (int i = 0; i < 4; i++) {
        // Some kernels forbid it.
        if (pwrite(memory, i % 2 ? "\xc3" : "\x90", 1, (off_t)sled) == 1) sled();
    }
    printf("%ld\n", totals->marks);
}

static void reloaded_library(void) {
    void *previous = NULL;
    for (int i = 0; i < 6; i++) {
        void *library = dlopen(i % 2 ? "./once.so" : "./twice.so", RTLD_NOW);
        CHECK(library);
        void (*call)(void (*)(void)) = dlsym(library, "call");
        CHECK(!previous || previous == call);
        previous = call;
        call(mark);
        dlclose(library);
    }
    printf("%ld\n", totals->marks);
}

static void vdso(void) {
    struct timespec now;
    for (int i = 0; i < 1000; i++) CHECK(clock_gettime(CLOCK_MONOTONIC, &now) == 0);
}

static void *sleep_until_done(void *unused) {
    while (!is_done) usleep(1000);
    return NULL;
}

static void *mark_until_done(void *unused) {
    for (int i = 0; !is_done; i++) {
        mark();
        if (i % 1000 == 0) usleep(100);
    }
    return NULL;
}

// Stores in writable code have the longest translations. Each round drops them all, until the
// cache is full of dead ones and has to be cleared under the other threads.
static void full_cache(void) {
    enum { STORES = 50000, SIZE = 2 * STORES + PAGE };
    unsigned char *code = allocate(SIZE, RWX), byte;
    for (int i = 0; i < STORES; i++) memcpy(code + 2 * i, "\x88\x07", 2); // mov [rdi], al
    code[2 * STORES] = 0xc3;
    pthread_t threads[] = {start(sleep_until_done, NULL), start(mark_until_done, NULL)};
    for (int i = 0; i < 40; i++) {
        ((void (*)(void *))code)(&byte);
        totals->generated_instructions += STORES + 1;
        mprotect(code, SIZE, RW);
        mprotect(code, SIZE, RWX);
    }
    is_done = 1;
    for (int i = 0; i < 2; i++) pthread_join(threads[i], NULL);
}

SCENARIOS(SCENARIO(rewritten), SCENARIO(write_xor_execute), SCENARIO(shared_file),
          SCENARIO(self_modifying), SCENARIO(changed_under_threads), SCENARIO(forked),
          SCENARIO(patched_text), SCENARIO(patched_through_proc), SCENARIO(reloaded_library),
          SCENARIO(vdso), SCENARIO(full_cache))
