/* The process's exit status, which Python's exit hooks can neither read nor set. */
#pragma once
#include <stdint.h>

/* Once Python has ended, turns a status of 0 into 1. */
void kf_fail_at_exit(void);
/* For Python 3.11, whose sys.exit makes no SystemExit object unless something catches it. Takes
 * the address of that function, and leaves any other object alone. */
void kf_make_exit_raise_an_instance(uintptr_t sys_exit);
