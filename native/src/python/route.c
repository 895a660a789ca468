/* Repeats a group's send or receive in one step, on a route that Python has worked out before.
 * Python takes over only if the call turns out to be slow or to fail. */
#include "python/transfer.h"

#include <string.h>

/* The fields of a `Route` tuple. */
enum { PEER, MODE, KEY, NOTE_END, DTYPE_NOTES, RECORDER, LABEL, YIELDS, TAKE_OVER };

/* Writes the note as collective/p2p/_notes.py does. Returns 0, with no error set, for an array
 * that is strided, read-only or otherwise unusual. */
static int open_array(transfer_object *self, PyObject *array) {
    kf_transfer *t = &self->transfer;
    if (PyTuple_Check(array)) {
        self->note = Py_XNewRef(PyTuple_GetItem(array, 3));
        if (!self->note || open_buffer(array, &self->buffer, 0)) return PyErr_Clear(), 0;
        t->note = PyBytes_AsString(self->note), t->note_size = (uint32_t)PyBytes_Size(self->note);
        return 1;
    }
    const numpy_array *fields = plain_array(array, !(t->mode & KF_SENDS));
    if (!fields) return 0;
    PyObject *spelled =
        PyDict_GetItemWithError(PyTuple_GetItem(self->route, DTYPE_NOTES), fields->dtype);
    if (!spelled) return PyErr_Clear(), 0;
    char *name, *end, *note = self->short_note;
    Py_ssize_t name_size, end_size, size;
    PyBytes_AsStringAndSize(spelled, &name, &name_size);
    PyBytes_AsStringAndSize(PyTuple_GetItem(self->route, NOTE_END), &end, &end_size);
    t->note = note, t->note_size = (uint32_t)(2 + 8 * fields->axes + name_size + end_size);
    if (t->note_size > sizeof self->short_note) return 0;
    *note++ = 0, *note++ = (char)fields->axes;
    uint32_t itemsize;
    size = *(uint32_t *)memcpy(&itemsize, name, sizeof itemsize);
    for (int axis = 0; axis < fields->axes; axis++)
        note = mempcpy(note, fields->shape + axis, 8), size *= fields->shape[axis];
    memcpy(mempcpy(note, name, (size_t)name_size), end, (size_t)end_size);
    self->buffer.buf = fields->data, self->buffer.len = size, self->buffer.obj = Py_NewRef(array);
    return 1;
}

/* Takes (routes, array, rank, name, timeout). Returns NULL if nothing was posted. */
static transfer_object *post_on_route(PyObject *const *arguments, Py_ssize_t count,
                                      int has_handle) {
    if (count != 5) return PyErr_SetString(PyExc_TypeError, "expected five arguments"), NULL;
    PyObject *rank = arguments[2], *name = arguments[3], *timeout = arguments[4];
    if (timeout != Py_None) {
        int is_number = PyFloat_CheckExact(timeout) || PyLong_CheckExact(timeout);
        if (!is_number || !(PyFloat_AsDouble(timeout) >= FIRST_WAIT_SECONDS))
            return PyErr_Clear(), NULL;
    }
    if (!PyLong_CheckExact(rank) || !PyUnicode_CheckExact(name)) return NULL;
    PyObject *by_rank = PyDict_GetItemWithError(arguments[0], name);
    PyObject *route = by_rank ? PyDict_GetItemWithError(by_rank, rank) : NULL;
    kf_peer *peer = route ? PyLong_AsVoidPtr(PyTuple_GetItem(route, PEER)) : NULL;
    if (!peer || !transfer_may_wait(peer)) return NULL;
    transfer_object *self = new_transfer(PyTuple_GetItem(route, MODE), PyTuple_GetItem(route, KEY));
    if (!self) return NULL;
    self->route = Py_NewRef(route);
    if (open_array(self, arguments[1])) {
        /* As collective/p2p/_messages.py chooses. */
        int is_small = self->buffer.len <= KF_LARGEST_EAGER, sends = self->transfer.mode & KF_SENDS;
        if (has_handle && (sends || !is_small)) self->transfer.mode |= KF_UNATTENDED;
        if (has_handle && sends && is_small) self->transfer.mode |= KF_COPIES;
        post_with_buffer(self, peer);
        self->recorded =
            begin_recorded_call(PyTuple_GetItem(route, RECORDER), PyTuple_GetItem(route, LABEL));
    }
    if (!self->recorded) Py_CLEAR(self);
    return self;
}

static int wait_on_route(transfer_object *self, double seconds) {
    int yields = PyTuple_GetItem(self->route, YIELDS) == Py_True;
    return wait_for_transfer(&self->transfer, seconds, yields);
}

static void finish(transfer_object *self) {
    if (self->transfer.message) transfer_take(&self->transfer, &self->sender, &self->sender);
    end_recorded_call(self->recorded, 0);
}

PyObject *repeat_message(PyObject *module, PyObject *const *arguments, Py_ssize_t count) {
    (void)module;
    transfer_object *self = post_on_route(arguments, count, 0);
    if (!self) return PyErr_Occurred() ? NULL : Py_NewRef(Py_False);
    PyObject *result = NULL;
    int state = wait_on_route(self, FIRST_WAIT_SECONDS);
    if (state != KF_TRANSFERRED) {
        result = PyObject_CallFunction(PyTuple_GetItem(self->route, TAKE_OVER), "OOOd", self,
                                       arguments[1], arguments[4],
                                       state == KF_WAITING ? FIRST_WAIT_SECONDS : 0);
    } else if (self->transfer.mode & KF_SENDS || !PyErr_CheckSignals()) {
        /* An interrupt that came during the wait leaves the message for the next receive. */
        finish(self);
        result = Py_NewRef(Py_True);
    }
    if (!result) transfer_retract(&self->transfer), end_recorded_call(self->recorded, 1);
    Py_DECREF(self);
    return result;
}

PyObject *start_message(PyObject *module, PyObject *const *arguments, Py_ssize_t count) {
    (void)module;
    transfer_object *self = post_on_route(arguments, count, 1);
    if (!self) return PyErr_Occurred() ? NULL : Py_NewRef(Py_False);
    if (transfer_state(&self->transfer) != KF_TRANSFERRED) return (PyObject *)self;
    finish(self);
    Py_DECREF(self);
    Py_RETURN_TRUE;
}

PyObject *settle_transfer(PyObject *object, PyObject *seconds) {
    transfer_object *self = (transfer_object *)object;
    double longest = PyFloat_AsDouble(seconds);
    if (!self->route || !(longest >= 0)) return PyErr_Format(PyExc_TypeError, "cannot settle");
    if (transfer_state(&self->transfer) == KF_WAITING &&
        !transfer_may_wait(PyLong_AsVoidPtr(PyTuple_GetItem(self->route, PEER))))
        Py_RETURN_FALSE;
    if (wait_on_route(self, longest) != KF_TRANSFERRED) Py_RETURN_FALSE;
    finish(self);
    PyBuffer_Release(&self->buffer);
    Py_RETURN_TRUE;
}
