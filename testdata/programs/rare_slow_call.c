// rare_slow_call [CALLS=5000] [PERIOD=1000]
// Calls `handle` CALLS times. One call in PERIOD also calls `rebuild`, and is far slower.

#include <stdlib.h>

static volatile unsigned table[512];

__attribute__((noinline)) void rebuild(void) {
    for (unsigned slot = 0; slot < 512; slot++)
        table[slot] = slot * 7;
}

static inline __attribute__((always_inline)) unsigned mix(unsigned value) {
    return value * 2654435761u >> 23;
}

__attribute__((noinline)) unsigned handle(unsigned request, unsigned period) {
    if (request % period == period - 1)
        rebuild();
    unsigned sum = 0;
    for (unsigned probe = 0; probe <= request % 8; probe++) {
        unsigned slot = mix(request + probe);
        if (slot % 4 == 0)
            table[slot] = probe;
        else
            sum += table[slot];
    }
    return sum;
}

int main(int argc, char **argv) {
    unsigned calls = argc > 1 ? atoi(argv[1]) : 5000;
    unsigned period = argc > 2 ? atoi(argv[2]) : 1000;
    for (unsigned request = 0; request < calls; request++)
        table[0] = handle(request, period);
    return 0;
}
