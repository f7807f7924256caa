// Threads and processes that start and end in every way.
#include "scenario.h"
#include <dirent.h>
#include <spawn.h>

extern char **environ;
static pthread_barrier_t barrier;

static void *mark_often(void *times) {
    for (long i = 0; i < (long)times; i++) mark();
    return NULL;
}

static void *meet_and_mark(void *times) {
    pthread_barrier_wait(&barrier);
    return mark_often(times);
}

static void many_threads(void) {
    pthread_t threads[300];
    pthread_barrier_init(&barrier, NULL, 300);
    for (int i = 0; i < 300; i++) threads[i] = start(meet_and_mark, (void *)20000);
    for (int i = 0; i < 300; i++) pthread_join(threads[i], NULL);
    for (int i = 0; i < 300; i++) pthread_join(start(mark_often, (void *)3), NULL);
}

static void *spin(void *unused) {
    for (volatile long i = 1; i; i++) {}
    return NULL;
}

static void *start_spinners(void *unused) {
    for (;;) pthread_join(start(mark_often, NULL), NULL);
}

// The process ends while other threads run, sleep and are being born.
static void exit_under_threads(void) {
    for (int i = 0; i < 10; i++) {
        pid_t child = fork();
        if (child == 0) {
            start(spin, NULL);
            start(start_spinners, NULL);
            start(start_spinners, NULL);
            usleep(1000 + 300 * i);
            mark();
            if (i % 2) kill(getpid(), SIGKILL);
            _exit(i);
        }
        printf("%x\n", status_of(child));
    }
}

// Processes are killed as they fork. Each child that exists must run, or the pipe stays open.
static void killed_while_forking(void) {
    int ends[2];
    char byte;
    CHECK(pipe(ends) == 0);
    for (int i = 0; i < 20; i++) {
        pid_t child = fork();
        while (child == 0) {
            if (fork() == 0) _exit(0);
        }
        usleep(3000 + 100 * i);
        kill(child, SIGKILL);
        status_of(child);
    }
    close(ends[1]);
    printf("%zd\n", read(ends[0], &byte, 1));
}

static void leaf(void) {
    mark();
    puts("leaf");
}

static void *exec_leaf(void *unused) {
    execl(program, program, "leaf", NULL);
    _exit(97);
}

// Children are killed at every stage of starting a program, some just after another signal.
static void killed_while_starting(void) {
    for (int i = 0; i < 60; i++) {
        pid_t child;
        char *arguments[] = {program, "linger_quietly", NULL};
        CHECK(posix_spawn(&child, program, NULL, NULL, arguments, environ) == 0);
        if (i % 3) usleep(i * i);
        if (i % 2) kill(child, SIGWINCH);
        kill(child, SIGKILL);
        CHECK(status_of(child) == SIGKILL);
    }
}

static void linger_quietly(void) { pause(); }

static void children(void) {
    pid_t child = fork();
    if (child == 0) {
        mark_often((void *)50000);
        _exit(3);
    }
    mark_often((void *)50000);
    printf("fork: %x\n", status_of(child));
    if ((child = vfork()) == 0) {
        mark();
        exec_leaf(NULL);
    }
    printf("vfork: %x\n", status_of(child));
    CHECK(posix_spawn(&child, program, NULL, NULL, (char *[]){program, "leaf", NULL}, environ) == 0);
    printf("posix_spawn: %x\n", status_of(child));
    printf("no such program: %d\n", posix_spawn(&child, "/", NULL, NULL, (char *[]){"", NULL}, environ));
}

static void exec_from_thread(void) {
    mark();
    print_totals();
    start(spin, NULL);
    start(exec_leaf, NULL);
    pause();
}

static void *outlive(void *first) {
    pthread_join((pthread_t)first, NULL);
    mark();
    print_totals();
    exit(5);
}

static void first_thread_exits(void) {
    start(outlive, (void *)pthread_self());
    pthread_exit(NULL);
}

// The recorder leaves no descriptor behind, in the program or in its children.
static void descriptors(void) {
    pid_t child = fork();
    if (child) status_of(child);
    pthread_join(start(mark_often, (void *)1), NULL);
    DIR *folder = opendir("/proc/self/fd");
    for (struct dirent *entry; (entry = readdir(folder));) puts(entry->d_name);
    if (!child) _exit(0);
}

static void *spin_until_told(void *flag) {
    while (!*(volatile int *)flag) usleep(100);
    return NULL;
}

static void *finish_daemon(void *unused) {
    int is_told = 0;
    char byte;
    pthread_t thread = start(spin_until_told, &is_told);
    printf("read %zd\n", read(0, &byte, 1));
    is_told = 1;
    pthread_join(thread, NULL);
    exit(0);
}

// A child lives on until its standard input ends.
static void daemonise(void) {
    if (fork() == 0) {
        start(finish_daemon, NULL);
        pthread_exit(NULL);
    }
}

// Prints the ids of two processes, one of them stopped, and waits.
static void linger(void) {
    pid_t child = fork();
    if (child == 0) raise(SIGSTOP);
    status_of(child);
    printf("%d %d\n", getpid(), child);
    pause();
}

// Waits for its input to end, with part of a segment of log, and then fills that segment and more.
static void wait_for_input(void) {
    mark_often((void *)30000);
    getchar();
    mark_often((void *)30000);
}

static void on_signal(int signal, siginfo_t *info, void *context) { mark(); }

// Does a bit of everything after a long trace.
static void long_run(void) {
    pthread_barrier_init(&barrier, NULL, 2);
    pthread_t sleeper = start(meet_and_mark, (void *)1000);
    mark_often((void *)30000000);
    pthread_barrier_wait(&barrier);
    pthread_join(sleeper, NULL);
    handle(SIGUSR1, on_signal, 0);
    raise(SIGUSR1);
    children();
    pthread_join(start(mark_often, (void *)1000), NULL);
    printf("%ld\n", totals->marks);
}

SCENARIOS(SCENARIO(many_threads), SCENARIO(exit_under_threads), SCENARIO(leaf), SCENARIO(children),
          SCENARIO(exec_from_thread), SCENARIO(first_thread_exits), SCENARIO(descriptors),
          SCENARIO(daemonise), SCENARIO(linger), SCENARIO(long_run), SCENARIO(killed_while_forking),
          SCENARIO(killed_while_starting), SCENARIO(linger_quietly), SCENARIO(wait_for_input))
