// Built with different values of TIMES, to be loaded in turn at one address.
void call(void (*function)(void)) {
    function();
    if (TIMES > 1) function();
}
