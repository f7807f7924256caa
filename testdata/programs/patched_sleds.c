// Built with clang -fxray-instrument. Calls `traced` 10 times, patches its sleds, and calls it 5
// times more. `idle` has sleds and never runs.

int __xray_patch(void);

static volatile int sink;

__attribute__((noinline, xray_always_instrument)) void traced(void) { sink++; }
__attribute__((noinline, xray_always_instrument)) void idle(void) { sink--; }

int main(void) {
    for (int call = 0; call < 10; call++)
        traced();
    if (__xray_patch() != 1)
        return 1;
    for (int call = 0; call < 5; call++)
        traced();
    return 0;
}
