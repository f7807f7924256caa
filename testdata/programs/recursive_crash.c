// Two functions call each other 2,000 deep. With an argument, the deepest call crashes.
#define ALONE __attribute__((noinline))

volatile int sink;
int *volatile target = (int *)&sink;

ALONE void store(void) {
    *target = 1; // the crash
}

void pong(int depth);

ALONE void ping(int depth) {
    if (depth > 0)
        pong(depth - 1);
    else
        store();
    sink++;
}

ALONE void pong(int depth) {
    ping(depth - 1);
    sink++;
}

int main(int count, char **arguments) {
    if (count > 1)
        target = 0;
    ping(2000);
    return 0;
}
