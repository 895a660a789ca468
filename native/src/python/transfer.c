#include "python/transfer.h"

#include <string.h>
#include <structmember.h>

#include "common/common.h"

/* Taking the GIL again would add a tenth to a small message, so it is kept up to these limits. */
#define LARGEST_COPY_WITH_GIL 16384
#define LONGEST_WAIT_WITH_GIL_NS 5000
#define MOST_COLLECTED 256

static PyTypeObject *type;

#define TRANSFER(object) (&((transfer_object *)(object))->transfer)

static void dealloc(PyObject *object) {
    transfer_object *self = (transfer_object *)object;
    if (self->transfer.mailbox) transfer_free(&self->transfer);
    PyBuffer_Release(&self->buffer);
    free(self->payload);
    Py_XDECREF(self->key);
    Py_XDECREF(self->note);
    Py_XDECREF(self->route);
    Py_XDECREF(self->recorded);
    PyObject_Free(self);
    Py_DECREF(type);
}

transfer_object *new_transfer(PyObject *mode, PyObject *key) {
    transfer_object *self = PyObject_New(transfer_object, type);
    if (!self) return NULL;
    zero_bytes(&self->transfer, offsetof(transfer_object, short_note) - sizeof(PyObject));
    self->key = Py_NewRef(key);
    self->transfer.mode = (int)PyLong_AsLong(mode);
    self->transfer.key = PyBytes_AsString(key);
    self->transfer.key_size = (uint32_t)PyBytes_Size(key);
    return self;
}

int open_buffer(PyObject *memory, Py_buffer *buffer, int is_written) {
    if (!PyTuple_Check(memory)) return PyObject_GetBuffer(memory, buffer, is_written);
    void *address = PyLong_AsVoidPtr(PyTuple_GetItem(memory, 1));
    Py_ssize_t size = PyLong_AsSsize_t(PyTuple_GetItem(memory, 2));
    return PyErr_Occurred() ? -1 : PyBuffer_FillInfo(buffer, memory, address, size, 0, 0);
}

static char *address_of(const Py_buffer *buffer) { return buffer->len ? buffer->buf : ""; }

void post_with_buffer(transfer_object *self, kf_peer *peer) {
    kf_transfer *t = &self->transfer;
    if (self->buffer.obj) t->data = address_of(&self->buffer), t->size = (uint64_t)self->buffer.len;
    int is_long = t->mode & KF_SENDS && t->size > LARGEST_COPY_WITH_GIL;
    PyThreadState *thread = is_long ? PyEval_SaveThread() : NULL;
    transfer_post(t, peer);
    if (thread) PyEval_RestoreThread(thread);
}

static PyObject *post_transfer(PyObject *module, PyObject *const *arguments, Py_ssize_t count) {
    (void)module;
    if (count != 5) return PyErr_Format(PyExc_TypeError, "expected peer, mode, key, buffer, note");
    kf_peer *peer = PyLong_AsVoidPtr(arguments[0]);
    transfer_object *self = new_transfer(arguments[1], arguments[2]);
    if (!self) return NULL;
    kf_transfer *t = &self->transfer;
    t->note = PyBytes_AsString(self->note = Py_NewRef(arguments[4]));
    t->note_size = (uint32_t)PyBytes_Size(self->note);
    if (PyErr_Occurred() || (arguments[3] != Py_None &&
                             open_buffer(arguments[3], &self->buffer, !(t->mode & KF_SENDS))))
        Py_CLEAR(self);
    else post_with_buffer(self, peer);
    return (PyObject *)self;
}

int wait_for_transfer(kf_transfer *t, double seconds, int yields) {
    if (transfer_state(t) != KF_WAITING) return transfer_state(t);
    int is_brief = seconds > 0 && !yields && t->data && t->size <= LARGEST_COPY_WITH_GIL;
    if (is_brief && transfer_wait(t, LONGEST_WAIT_WITH_GIL_NS, 0)) return transfer_state(t);
    PyThreadState *thread = seconds > 0 ? PyEval_SaveThread() : NULL;
    int state = transfer_wait(t, (uint64_t)(seconds * 1e9), yields);
    if (thread) PyEval_RestoreThread(thread);
    return state;
}

static PyObject *wait_method(PyObject *self, PyObject *const *arguments, Py_ssize_t count) {
    double seconds = count == 2 ? PyFloat_AsDouble(arguments[0]) : -1;
    if (!(seconds >= 0)) return PyErr_Format(PyExc_TypeError, "expected seconds and yields");
    return PyLong_FromLong(wait_for_transfer(TRANSFER(self), seconds, arguments[1] == Py_True));
}

static PyObject *watch(PyObject *self, PyObject *unused) {
    (void)unused;
    return PyLong_FromLong(transfer_watch(TRANSFER(self)));
}

static PyObject *release(PyObject *self, PyObject *unused) {
    (void)unused;
    transfer_release(TRANSFER(self));
    Py_RETURN_NONE;
}

static PyObject *retract(PyObject *self, PyObject *unused) {
    (void)unused;
    transfer_retract(TRANSFER(self));
    PyBuffer_Release(&((transfer_object *)self)->buffer);
    Py_RETURN_NONE;
}

static PyObject *arrival(PyObject *self, PyObject *unused) {
    (void)unused;
    kf_arrival found;
    if (!transfer_arrival(TRANSFER(self), &found)) Py_RETURN_NONE;
    PyObject *result = Py_BuildValue("KKKKy#", found.number, found.peer, found.size, found.received,
                                     found.note, (Py_ssize_t)found.note_size);
    free(found.note);
    return result;
}

static PyObject *supply(PyObject *object, PyObject *const *arguments, Py_ssize_t count) {
    transfer_object *self = (transfer_object *)object;
    if (count != 2) return PyErr_Format(PyExc_TypeError, "expected a number and a buffer or size");
    uint64_t number = PyLong_AsUnsignedLongLong(arguments[0]);
    int makes_bytes = PyLong_Check(arguments[1]);
    Py_ssize_t size = makes_bytes ? PyLong_AsSsize_t(arguments[1]) : 0;
    if (PyErr_Occurred()) return NULL;
    PyObject *memory =
        makes_bytes ? PyBytes_FromStringAndSize(NULL, size) : Py_NewRef(arguments[1]);
    Py_buffer buffer, unused;
    int failed = !memory || open_buffer(memory, &buffer, !makes_bytes);
    Py_XDECREF(memory);
    if (failed) return NULL;
    int fits = transfer_supply(&self->transfer, number, address_of(&buffer), (uint64_t)buffer.len);
    unused = fits ? self->buffer : buffer;
    if (fits) self->buffer = buffer, self->has_own_bytes = makes_bytes;
    PyBuffer_Release(&unused);
    return PyBool_FromLong(fits);
}

static PyObject *take(PyObject *object, PyObject *unused) {
    (void)unused;
    transfer_object *self = (transfer_object *)object;
    uint64_t size = 0;
    char *payload = transfer_take(&self->transfer, &size, &self->sender);
    PyObject *result = payload               ? PyBytes_FromStringAndSize(payload, (Py_ssize_t)size)
                       : self->has_own_bytes ? Py_XNewRef(self->buffer.obj)
                                             : PyLong_FromUnsignedLongLong(size);
    free(payload);
    if (transfer_state(&self->transfer) >= KF_TRANSFERRED) PyBuffer_Release(&self->buffer);
    self->has_own_bytes = 0;
    return result;
}

static PyObject *take_in_place(PyObject *object, PyObject *unused) {
    (void)unused;
    transfer_object *self = (transfer_object *)object;
    if (!self->payload)
        self->payload = transfer_take(&self->transfer, &self->payload_size, &self->sender);
    Py_RETURN_NONE;
}

static int get_buffer(PyObject *object, Py_buffer *view, int flags) {
    transfer_object *self = (transfer_object *)object;
    Py_ssize_t size = self->payload ? (Py_ssize_t)self->payload_size : 0;
    return PyBuffer_FillInfo(view, object, self->payload, size, 0, flags);
}

static PyObject *get_state(PyObject *self, void *unused) {
    (void)unused;
    return PyLong_FromLong(transfer_state(TRANSFER(self)));
}

static PyObject *collect(PyObject *module, PyObject *address) {
    (void)module;
    kf_mailbox *mailbox = PyLong_AsVoidPtr(address);
    PyThreadState *thread = PyEval_SaveThread();
    mailbox_turn(mailbox);
    PyEval_RestoreThread(thread);
    /* Made first, since making it may run a collection that frees a transfer. */
    PyObject *found = PyList_New(0);
    kf_transfer *ended[MOST_COLLECTED];
    for (int count = MOST_COLLECTED, has_notices = 0; found && count == MOST_COLLECTED;) {
        count = mailbox_collect(mailbox, ended, MOST_COLLECTED, &has_notices);
        for (int i = 0; found && i < count; i++)
            if (PyList_Append(found, (PyObject *)ITEM(ended[i], transfer_object, transfer)))
                Py_CLEAR(found);
        if (found && has_notices && PyList_Append(found, Py_None)) Py_CLEAR(found);
    }
    return found;
}

int add_transfers(PyObject *module) {
    static PyMethodDef methods[] = {
        FAST_FUNCTION("wait", wait_method),
        FAST_FUNCTION("supply", supply),
        {"settle", settle_transfer, METH_O, NULL},
        {"watch", watch, METH_NOARGS, NULL},
        {"release", release, METH_NOARGS, NULL},
        {"retract", retract, METH_NOARGS, NULL},
        {"arrival", arrival, METH_NOARGS, NULL},
        {"take", take, METH_NOARGS, NULL},
        {"take_in_place", take_in_place, METH_NOARGS, NULL},
        {0},
    };
    static PyMemberDef members[] = {
        {"sender", T_ULONGLONG, offsetof(transfer_object, sender), READONLY, NULL},
        {"route", T_OBJECT, offsetof(transfer_object, route), READONLY, NULL},
        {"recorded", T_OBJECT, offsetof(transfer_object, recorded), READONLY, NULL},
        {"sent", T_ULONGLONG, offsetof(transfer_object, transfer.position), READONLY, NULL},
        {"ping_ns", T_ULONGLONG, offsetof(transfer_object, transfer.ping_ns), READONLY, NULL},
        {"is_offered", T_INT, offsetof(transfer_object, transfer.has_ticket), READONLY, NULL},
        {0},
    };
    static PyGetSetDef properties[] = {{"state", get_state, NULL, NULL, NULL}, {0}};
    static PyMethodDef functions[] = {FAST_FUNCTION("post_transfer", post_transfer),
                                      FAST_FUNCTION("repeat_message", repeat_message),
                                      FAST_FUNCTION("start_message", start_message),
                                      {"collect", collect, METH_O, NULL},
                                      {0}};
    static PyType_Slot slots[] = {{Py_tp_dealloc, dealloc}, {Py_tp_methods, methods},
                                  {Py_tp_members, members}, {Py_tp_getset, properties},
                                  {Py_bf_getbuffer, get_buffer}, {0}};
    static PyType_Spec spec = {"kungfu.native.Transfer", sizeof(transfer_object), 0,
                               Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION, slots};
    type = (PyTypeObject *)PyType_FromSpec(&spec);
    return type ? PyModule_AddFunctions(module, functions) : -1;
}
