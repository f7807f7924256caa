// A process to attach to. It starts two threads and prints a line. For each line of input, those
// threads call `in_old_thread` 50 times each, a new one calls `in_new_thread` 70 times, and it
// prints a line.
#include <pthread.h>
#include <unistd.h>

static volatile unsigned sink;
static pthread_barrier_t barrier;

__attribute__((noipa)) void in_old_thread(void) { sink += 1; }
__attribute__((noipa)) void in_new_thread(void) { sink += 2; }

static void *old_thread(void *unused) {
    for (;;) {
        pthread_barrier_wait(&barrier);
        for (int i = 0; i < 50; i++)
            in_old_thread();
        pthread_barrier_wait(&barrier);
    }
    return unused;
}

static void *new_thread(void *unused) {
    for (int i = 0; i < 70; i++)
        in_new_thread();
    return unused;
}

int main(void) {
    pthread_t thread;
    pthread_barrier_init(&barrier, 0, 3);
    for (int i = 0; i < 2; i++)
        pthread_create(&thread, 0, old_thread, 0);
    char line[16];
    while (write(1, "\n", 1) == 1 && read(0, line, sizeof line) > 0) {
        pthread_barrier_wait(&barrier);
        pthread_create(&thread, 0, new_thread, 0);
        pthread_join(thread, 0);
        pthread_barrier_wait(&barrier);
    }
    return 0;
}
