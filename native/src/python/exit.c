#include "exit.h"

#include <stdio.h>
#include <stdlib.h>

static void fail_unless_failed(int status, void *unused) {
    (void)unused;
    if (status) return;
    fflush(NULL);
    _Exit(1);
}

#ifdef __GLIBC__
void kf_fail_at_exit(void) { on_exit(fail_unless_failed, NULL); }
#else /* No other C library tells a hook the status. */
static void fail(void) { fail_unless_failed(0, NULL); }
void kf_fail_at_exit(void) { atexit(fail); }
#endif
