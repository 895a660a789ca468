/* A circular list whose nodes lie inside its items. A node in no list is zeroed. */
#pragma once
#include <stddef.h>

typedef struct list {
    struct list *previous, *next;
} list;

#define ITEM(node, type, field) ((type *)(void *)((char *)(node) - offsetof(type, field)))
#define FIRST(head, type, field) (list_is_empty(head) ? NULL : ITEM((head)->next, type, field))
/* The body may remove `node`, but no other. */
#define EACH(node, head) \
    for (list *node = (head)->next, *after; after = node->next, node != (head); node = after)

static inline void list_init(list *head) { head->previous = head->next = head; }

static inline int list_is_empty(const list *head) { return head->next == head; }

/* Before a list's head is its end. Does nothing to a node that is listed already. */
static inline void list_add(list *before, list *node) {
    if (node->next) return;
    *node = (list){before->previous, before};
    node->previous->next = before->previous = node;
}

static inline void list_remove(list *node) {
    if (!node->next) return;
    node->previous->next = node->next;
    node->next->previous = node->previous;
    *node = (list){0};
}
