/* Enough regular and irregular flow for the decoder to learn phrases, in which calls are
   sometimes to functions that are on the stack already. It has no library, so _start is on the
   stack from the first instruction to the last. */
#define SEPARATE __attribute__((noinline))

static unsigned long seed = 1;
static volatile unsigned long sink;

static SEPARATE unsigned long random_bits(int count) {
    seed = seed * 6364136223846793005UL + 1442695040888963407UL;
    return seed >> (64 - count);
}

static SEPARATE void leaf(void) { sink++; }

static SEPARATE void jumps_on(void) {
    sink++;
    leaf();
}

static void (*volatile indirect[])(void) = {leaf, jumps_on};

static SEPARATE void tree(int depth) {
    sink++;
    if (depth == 0)
        return;
    for (int child = 0; child < 3; child++)
        indirect[child & 1]();
    tree(0);
    if (random_bits(3) != 0)
        tree(depth - 1);
    sink++;
}

void _start(void) {
    for (int round = 0; round < 150000; round++) {
        tree(0);
        jumps_on();
        tree(round < 75000 ? 1 : random_bits(2));
    }
    __asm__ volatile("syscall" : : "a"(60), "D"(0));
}
