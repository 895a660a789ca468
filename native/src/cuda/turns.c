#include "cuda/turns.h"

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static list turns = {&turns, &turns};
static uint64_t highest;

static void wake_others_and_unlock(const launch_turn *turn) {
    EACH(node, &turns) {
        if (node != &turn->node) control_wake(ITEM(node, launch_turn, node)->control);
    }
    pthread_mutex_unlock(&lock);
}

uint64_t turn_propose(launch_turn *turn) {
    pthread_mutex_lock(&lock);
    turn->number = ++highest;
    list_add(&turns, &turn->node);
    pthread_mutex_unlock(&lock);
    return turn->number;
}

void turn_fix(launch_turn *turn, uint64_t largest) {
    pthread_mutex_lock(&lock);
    turn->number = largest;
    if (largest > highest) highest = largest;
    wake_others_and_unlock(turn);
}

int turn_has_come(launch_turn *turn) {
    int is_first = 1;
    pthread_mutex_lock(&lock);
    EACH(node, &turns) {
        const launch_turn *other = ITEM(node, launch_turn, node);
        int is_earlier = other->number == turn->number ? other->group < turn->group
                                                       : other->number < turn->number;
        if (is_earlier && other->device == turn->device) is_first = 0;
    }
    pthread_mutex_unlock(&lock);
    return is_first;
}

void turn_end(launch_turn *turn) {
    pthread_mutex_lock(&lock);
    list_remove(&turn->node);
    wake_others_and_unlock(turn);
}
