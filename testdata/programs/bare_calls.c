// Needs no libc (-nostdlib -static-pie), so it runs the same instructions wherever it is loaded.

static volatile int sink;

__attribute__((noipa)) static void step(int round) {
    if (round % 3 == 0)
        sink++;
}

void _start(void) {
    for (int round = 0; round < 10; round++)
        step(round);
    __asm__ volatile("syscall" : : "a"(231 /* exit_group */), "D"(0));
}
