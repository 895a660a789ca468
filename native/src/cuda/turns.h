/* Gives the NCCL launches of all groups one order, which every rank follows on its device.
 *
 * A kernel that waits for its peers can keep another from starting, so two ranks that launch two
 * groups' kernels in opposite orders may deadlock. This is Skeen's algorithm: each rank proposes a
 * number above all that it has seen, the largest counts, and the lowest number goes first. */
#pragma once
#include "common/control.h"
#include "common/list.h"

typedef struct {
    list node;
    int device;
    uint64_t number, group; /* the group breaks ties */
    engine_control *control;
} launch_turn;

/* Returns this rank's proposal. The caller has set all but `number`. */
uint64_t turn_propose(launch_turn *turn);
void turn_fix(launch_turn *turn, uint64_t largest);
/* Only for a fixed turn. Its engine is woken when the answer may have changed. */
int turn_has_come(launch_turn *turn);
/* Does nothing to a turn that has ended, or was never proposed. */
void turn_end(launch_turn *turn);
