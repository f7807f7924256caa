#include <setjmp.h>

#include "mark.h"

static jmp_buf place;
static volatile int never;

// stack: 20 main guard descend*5
FUNCTION void descend(int levels) {
    if (levels > 1) {
        descend(levels - 1);
    } else if (!never) {
        mark();
        longjmp(place, 1);
    }
    NO_TAIL_CALL();
}

// stack: 20 main guard
FUNCTION void guard(void) {
    if (setjmp(place)) mark(); else descend(5);
    NO_TAIL_CALL();
}

// The jump leads to the second of six activations, not to the newest.
// stack: 1 main nest*2
FUNCTION void nest(int level) {
    if (level == 2) {
        if (setjmp(place)) {
            mark();
            NO_TAIL_CALL();
            return;
        }
    }
    if (level < 6) nest(level + 1); else if (!never) longjmp(place, 1);
    NO_TAIL_CALL();
}

// stack: 1 main
int main(void) {
    for (int round = 0; round < 20; round++) guard();
    nest(1);
    mark();
    return 0;
}
