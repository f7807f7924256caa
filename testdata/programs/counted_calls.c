// Calls `outer` ROUNDS times (the first argument, or 1000); each round calls `inner` three times.
// With a second argument it then dies of SIGSEGV in `crash`.
#include <stdlib.h>

static volatile unsigned state = 1;

__attribute__((noipa)) void inner(void) {
    if (state & 1)
        state = state * 3 + 1;
    else
        state /= 2;
}

// Called through a pointer, so that each call costs a TIP packet.
static void (*volatile indirect)(void) = inner;

__attribute__((noipa)) void outer(unsigned round) {
    state += round;
    inner();
    indirect();
    indirect();
    state++;
}

__attribute__((noipa)) void crash(void) { *(volatile int *)0 = state; }

int main(int argc, char **argv) {
    unsigned rounds = argc > 1 ? atoi(argv[1]) : 1000;
    for (unsigned round = 0; round < rounds; round++)
        outer(round);
    if (argc > 2)
        crash();
    return 0;
}
