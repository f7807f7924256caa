/* Spends most of its trace five frames deep. */
#include "mark.h"

// stack: 1000000 main outer inner*3
FUNCTION void inner(int levels) {
    if (levels > 1) {
        inner(levels - 1);
    } else {
        for (int round = 0; round < 1000000; round++) mark();
    }
    NO_TAIL_CALL();
}

FUNCTION void outer(void) {
    inner(3);
    NO_TAIL_CALL();
}

int main(void) {
    outer();
    return 0;
}
