/* Each program here calls mark() from known places, and lists them in comments:
 *
 *   stack: COUNT main outer inner*3     mark() is called COUNT times, with exactly this stack
 *   calls: COUNT function               the function is called COUNT times
 *
 * A stack is given from `main` on, or whole if it has no `main`. `...` stands for any frames. */

#ifdef __clang__
#define FUNCTION __attribute__((noinline))
#else
#define FUNCTION __attribute__((noipa))
#endif

/* Keeps the call before it from becoming a tail call or a loop. */
#define NO_TAIL_CALL() __asm__ volatile("")

static volatile int marks;

static FUNCTION void mark(void) { marks++; }
