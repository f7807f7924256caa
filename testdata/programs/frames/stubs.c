/* Calls through the PLT, the lazy resolver, IFUNC and, if built so, retpolines. */
#include <stdlib.h>

#include "mark.h"

// stack: 6 main chosen
// stack: 3 main jumper chosen
// calls: 9 chosen
static FUNCTION void chosen(void) { mark(); }
static void (*choose(void))(void) { return chosen; }
void dispatched(void) __attribute__((ifunc("choose")));
void (*volatile pointer)(void) = chosen;

FUNCTION void jumper(void) { pointer(); }

// The first call goes through the resolver, and each is still one call of the real callee.
// stack: 3 main search lfind compare
// calls: 3 lfind
void *lfind(const void *, const void *, size_t *, size_t, int (*)(const void *, const void *));
static FUNCTION int compare(const void *a, const void *b) {
    mark();
    return a != b;
}
static size_t length = 1;
FUNCTION void *search(void) { return lfind(&length, &length, &length, 1, compare); }

// A jump table stays in its function, even through a retpoline.
// calls: 3 table
// stack: 3 main table
FUNCTION void table(int index) {
    static void *const volatile targets[] = {&&even, &&odd};
    goto *targets[index & 1];
even:
    marks += 2;
odd:
    mark();
    NO_TAIL_CALL();
}

// stack: 1 main
int main(void) {
    for (int round = 0; round < 3; round++) {
        dispatched();
        pointer();
        jumper();
        search();
        table(round);
    }
    mark();
    return 0;
}
