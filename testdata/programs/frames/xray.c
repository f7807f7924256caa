/* Patches its XRay sleds at run time, so that trampolines call a handler on entry and exit. */
#include "mark.h"

#define PLAIN __attribute__((xray_never_instrument)) FUNCTION
#define TRACED __attribute__((xray_always_instrument)) FUNCTION

int __xray_set_handler(void (*)(int, int));
int __xray_patch(void);
int __xray_unpatch(void);

// stack: 5 main traced __xray_FunctionEntry handler
// stack: 5 main traced __xray_FunctionExit handler
PLAIN void handler(int function, int event) { mark(); }

// stack: 15 main traced
// calls: 15 traced
TRACED void traced(void) {
    mark();
    NO_TAIL_CALL();
}

// stack: 1 main
PLAIN int main(void) {
    __xray_set_handler(handler);
    for (int round = 0; round < 15; round++) {
        if (round == 5) __xray_patch();
        if (round == 10) __xray_unpatch();
        traced();
    }
    mark();
    return 0;
}
