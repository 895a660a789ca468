/* `Transfer`: a kf_transfer with the buffer that it uses. native/_direct.py describes its methods.
 *
 * The mailbox's lock is taken with the GIL held, since its holders never need the GIL. */
#pragma once
#include "python/objects.h"

#include "messages/transfer.h"

typedef struct {
    PyObject_HEAD
    kf_transfer transfer;
    uint64_t sender;
    PyObject *key, *note;
    Py_buffer buffer;
    int has_own_bytes;
    char *payload; /* that it has taken in place */
    uint64_t payload_size;
    /* Only if it was posted on a route. */
    PyObject *route, *recorded;
    char short_note[160];
} transfer_object;

transfer_object *new_transfer(PyObject *mode, PyObject *key);
/* Takes a buffer, or memory as a tuple of its owner, address and size. Returns -1 if it fails. */
int open_buffer(PyObject *memory, Py_buffer *buffer, int is_written);
void post_with_buffer(transfer_object *self, kf_peer *peer);
int wait_for_transfer(kf_transfer *t, double seconds, int yields);

/* In route.c */
PyObject *settle_transfer(PyObject *self, PyObject *seconds);
PyObject *repeat_message(PyObject *module, PyObject *const *arguments, Py_ssize_t count);
PyObject *start_message(PyObject *module, PyObject *const *arguments, Py_ssize_t count);
