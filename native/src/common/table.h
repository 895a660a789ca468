/* A hash table whose nodes lie inside its items. Adding cannot fail: it only gets slower. */
#pragma once
#include <stdint.h>
#include <stdlib.h>

typedef struct table_node {
    struct table_node *next;
    uint64_t hash;
} table_node;

/* Zeroed at first. Until it has grown, `only` is its one bucket. */
typedef struct {
    table_node **buckets, *only;
    uint64_t mask, count;
} table;

static inline table_node **table_bucket(table *t, uint64_t hash) {
    return t->buckets ? &t->buckets[(hash * 0x9E3779B97F4A7C15u >> 32) & t->mask] : &t->only;
}

/* The first node with this hash after `previous`, or else from the start. */
static inline table_node *table_find(table *t, uint64_t hash, table_node *previous) {
    table_node *node = previous ? previous->next : *table_bucket(t, hash);
    while (node && node->hash != hash) node = node->next;
    return node;
}

static inline void table_link(table *t, table_node *node) {
    table_node **bucket = table_bucket(t, node->hash);
    node->next = *bucket;
    *bucket = node;
}

static inline void table_add(table *t, table_node *node, uint64_t hash) {
    uint64_t size = t->mask + 1;
    table_node **grown = ++t->count > size ? calloc(4 * size, sizeof *grown) : NULL;
    if (grown) {
        table_node **old = t->buckets;
        t->buckets = grown, t->mask = 4 * size - 1;
        for (uint64_t i = 0; i < size; i++)
            for (table_node *each = old ? old[i] : t->only, *next; each; each = next)
                next = each->next, table_link(t, each);
        free(old);
    }
    node->hash = hash;
    table_link(t, node);
}

static inline void table_remove(table *t, table_node *node) {
    table_node **place = table_bucket(t, node->hash);
    while (*place != node) place = &(*place)->next;
    *place = node->next;
    t->count--;
}
