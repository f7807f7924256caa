/* Three fibers that all stop at the same instruction. */
#include <stdlib.h>
#include <ucontext.h>

#include "mark.h"

enum { STACK_BYTES = 1 << 16 };
static int running, finished;

#ifdef HAND_WRITTEN
static void *scheduler, *fibers[3];
void swap(void **save, void **load);
__asm__(".text; .type swap, @function\n"
        "swap: push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15\n"
        "mov %rsp, (%rdi); mov (%rsi), %rsp\n"
        "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp; ret\n"
        ".size swap, . - swap");

static FUNCTION void leave(void) { swap(&fibers[running], &scheduler); }

static void create(int index, void (*function)(void)) {
    void **top = (void **)((char *)malloc(STACK_BYTES) + STACK_BYTES);
    top[-1] = leave;
    top[-2] = function;
    fibers[index] = top - 8;
}
#else
static ucontext_t scheduler, fibers[3];
#define swap swapcontext

static FUNCTION void create(int index, void (*function)(void)) {
    getcontext(&fibers[index]);
    fibers[index].uc_stack = (stack_t){.ss_sp = malloc(STACK_BYTES), .ss_size = STACK_BYTES};
    fibers[index].uc_link = &scheduler;
    makecontext(&fibers[index], function, 0);
}
#endif

// stack: 256 left left_loop yield
// stack: 256 right yield
// calls: 768 yield
FUNCTION void yield(int is_marked) {
    swap(&fibers[running], &scheduler);
    if (is_marked) mark();
    NO_TAIL_CALL();
}

// `left` is never returned to in between, and is on the stack all the same.
// calls: 1 left_loop
// calls: 1 left
FUNCTION void left_loop(void) {
    for (int round = 0; round < 256; round++) yield(1);
}
FUNCTION void left(void) {
    left_loop();
    finished++;
}

FUNCTION void right(void) {
    for (int round = 0; round < 256; round++) yield(1);
    finished++;
}

// stack: 256 generator walk*9
// calls: 511 walk
FUNCTION void walk(int levels) {
    if (levels == 1) {
        yield(0);
        mark();
    } else {
        walk(levels - 1);
        walk(levels - 1);
    }
    NO_TAIL_CALL();
}
FUNCTION void generator(void) {
    walk(9);
    finished++;
}

// stack: 771 main schedule
FUNCTION void schedule(void) {
    for (running = 0; finished < 3; running = (running + 1) % 3) {
        swap(&scheduler, &fibers[running]);
        mark();
    }
}

// stack: 1 main
int main(void) {
    create(0, left);
    create(1, right);
    create(2, generator);
    schedule();
    mark();
    return 0;
}
