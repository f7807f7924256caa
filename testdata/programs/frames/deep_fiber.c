/* A fiber that is switched out at every level of a deep recursion. Opening all of its frames
 * again each time would take 5,000,000,000 steps. */
#include <ucontext.h>

#include "mark.h"

static ucontext_t scheduler, fiber;
static char stack[16 << 20];
static volatile int is_done;

// calls: 100000 descend
// stack: 1 start descend*100
static FUNCTION void descend(int depth) {
    swapcontext(&fiber, &scheduler);
    if (depth == 100) mark();
    if (depth < 100000) descend(depth + 1);
    NO_TAIL_CALL();
}

static FUNCTION void start(void) {
    descend(1);
    is_done = 1;
}

int main(void) {
    getcontext(&fiber);
    fiber.uc_stack = (stack_t){.ss_sp = stack, .ss_size = sizeof stack};
    fiber.uc_link = &scheduler;
    makecontext(&fiber, start, 0);
    while (!is_done) swapcontext(&scheduler, &fiber);
    return 0;
}
