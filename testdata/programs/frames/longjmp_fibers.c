/* Fibers that switch by longjmp, as QEMU's do. */
#undef _FORTIFY_SOURCE
#include <setjmp.h>
#include <stdlib.h>
#include <ucontext.h>

#include "mark.h"

enum { MAIN, LEFT, RIGHT, STACK_BYTES = 1 << 16 };
static jmp_buf places[3];

FUNCTION void pass(int from, int to) {
    if (!_setjmp(places[from])) _longjmp(places[to], 1);
}

// stack: 100 left
FUNCTION void left(void) {
    for (;; mark()) pass(LEFT, MAIN);
}

// stack: 100 right
FUNCTION void right(void) {
    for (;; mark()) pass(RIGHT, MAIN);
}

FUNCTION void create(void (*function)(void)) {
    ucontext_t context;
    getcontext(&context);
    context.uc_stack = (stack_t){.ss_sp = malloc(STACK_BYTES), .ss_size = STACK_BYTES};
    makecontext(&context, function, 0);
    if (!_setjmp(places[MAIN])) setcontext(&context);
}

// stack: 100 main
int main(void) {
    create(left);
    create(right);
    for (int round = 0; round < 100; round++) {
        pass(MAIN, LEFT);
        pass(MAIN, RIGHT);
        mark();
    }
    return 0;
}
