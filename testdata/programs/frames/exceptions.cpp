#include "mark.h"

static volatile int never;

struct Cleanup {
    __attribute__((always_inline)) ~Cleanup() { mark(); }
};

// Each destructor runs in its own activation.
// stack: 40 main catcher rethrower descend
// stack: 40 main catcher rethrower descend*2
// stack: 40 main catcher rethrower descend*3
// calls: 120 descend
FUNCTION void descend(int levels) {
    Cleanup cleanup;
    if (levels > 1) descend(levels - 1); else if (!never) throw levels;
    NO_TAIL_CALL();
}

// stack: 40 main catcher rethrower
FUNCTION void rethrower() {
    try {
        descend(3);
    } catch (int) {
        mark();
        throw;
    }
}

// stack: 40 main catcher
FUNCTION void catcher() {
    try {
        rethrower();
    } catch (...) {
        mark();
    }
}

// Only the second of six activations is inside `try`.
// stack: 1 main nest*2
FUNCTION void nest(int level) {
    if (level == 2) {
        try {
            nest(level + 1);
        } catch (int) {
            mark();
        }
    } else if (level < 6) {
        nest(level + 1);
    } else if (!never) {
        throw level;
    }
    NO_TAIL_CALL();
}

// The landing pad may lie just where the throwing call would return to.
// stack: 1 main throws_outside_try
FUNCTION void throws_outside_try(int level) {
    if (level == 2) throw level;
    try {
        throws_outside_try(level + 1);
    } catch (int) {
        mark();
    }
}

// stack: 1 main
int main() {
    for (int round = 0; round < 40; round++) catcher();
    nest(1);
    throws_outside_try(1);
    mark();
    return 0;
}
