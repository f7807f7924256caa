// Known call counts across threads, fork and exec:
//   in_main 100, in_thread 3 x 200, in_child 300, after_exec 400.
// The yields make the threads take turns on the processors.
#include <pthread.h>
#include <sched.h>
#include <sys/wait.h>
#include <unistd.h>

static volatile unsigned sink;

__attribute__((noipa)) void in_main(void) { sink += 1; }
__attribute__((noipa)) void in_thread(void) { sink += 2; }
__attribute__((noipa)) void in_child(void) { sink += 3; }
__attribute__((noipa)) void after_exec(void) { sink += 4; }

static void repeat(void (*function)(void), int times) {
    for (int i = 0; i < times; i++) {
        function();
        if (i % 20 == 0)
            sched_yield();
    }
}

static void *thread(void *unused) {
    repeat(in_thread, 200);
    return unused;
}

int main(int argc, char **argv) {
    if (argc > 1) {
        repeat(after_exec, 400);
        return 0;
    }
    pthread_t threads[3];
    for (int i = 0; i < 3; i++)
        pthread_create(&threads[i], 0, thread, 0);
    if (fork() == 0) {
        repeat(in_child, 300);
        execl(argv[0], argv[0], "again", (char *)0);
        _exit(1);
    }
    repeat(in_main, 100);
    for (int i = 0; i < 3; i++)
        pthread_join(threads[i], 0);
    int status;
    wait(&status);
    return status != 0;
}
