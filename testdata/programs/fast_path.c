// Keys run from 0 to 99, and an inlined look-up has a fast path for those below LIMIT.
// With the default, 20,000 look-ups take the slow path 2,000 times.
#ifndef LIMIT
#define LIMIT 90
#endif

#define ALONE __attribute__((noinline))

volatile unsigned sink, rounds = 40, never;

ALONE unsigned compute(unsigned key) {
    for (unsigned round = 0; round < rounds; round++) // the inner loop
        sink += key;
    return sink;
}

static inline __attribute__((always_inline)) unsigned look_up(unsigned key) {
    if (key < LIMIT) // the branch
        return sink;
    return compute(key); // the slow path
}

ALONE void unused(void) {
    sink = 0; // never runs
}

ALONE void even(void) { sink += 2; }
ALONE void odd(void) { sink += 1; }
void (*volatile handlers[])(void) = {even, odd, odd, odd};

ALONE void serve(unsigned request) {
    // Lines may be added here.
    if (never) // never true
        unused();
    sink = look_up(request % 100);
    handlers[request % 4]();
    sink++;
}

int main(void) {
    for (unsigned request = 0; request < 20000; request++)
        serve(request);
    return 0;
}
