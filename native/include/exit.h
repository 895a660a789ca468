/* Changes the process's exit status, which Python's exit hooks can neither read nor set. */
#pragma once

/* Once Python has ended, turns a status of 0 into 1. */
void kf_fail_at_exit(void);
