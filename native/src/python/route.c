/* Repeats a group's send or receive in one step, on a route that Python has worked out before.
 * Python takes over only if the call turns out to be slow or to fail. */
#include "python/transfer.h"

#include <string.h>

/* The fields of a `Route` tuple. */
enum { PEER, MODE, KEY, NOTE_END, DTYPE_NOTES, RECORDER, LABEL, YIELDS, TAKE_OVER };

/* The start of PyArrayObject, which is part of NumPy's stable ABI. Asking an array for its dtype
 * and its buffer would add a tenth to a small message. */
typedef struct {
    PyObject_HEAD
    char *data;
    int axes;
    Py_ssize_t *shape, *strides;
    PyObject *base, *dtype;
    int flags;
} numpy_array;

enum { C_CONTIGUOUS = 1, WRITEABLE = 0x400, WARNS = INT_MIN };

/* Set once, by call_directly. Both pairs begin with the one for sending. */
static PyObject *plain_functions[2], *routes, *array_type;
static PyObject *no_name, *name_keyword, *out_keyword, *timeout_keyword;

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
    const numpy_array *fields = (numpy_array *)array;
    int needed = C_CONTIGUOUS | (t->mode & KF_SENDS ? 0 : WRITEABLE);
    if ((PyObject *)Py_TYPE(array) != array_type || (fields->flags & (needed | WARNS)) != needed)
        return 0;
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

/* `kf.send` and `kf.recv` themselves. A Python function around them would add a quarter. */

static PyObject *call_plain_function(int sends, PyObject *const *arguments, Py_ssize_t count,
                                     PyObject *names) {
    PyObject *positional = PyTuple_New(count), *named = PyDict_New(), *result = NULL;
    int failed = !positional || !named;
    for (Py_ssize_t i = 0; !failed && i < count; i++)
        PyTuple_SetItem(positional, i, Py_NewRef(arguments[i]));
    for (Py_ssize_t i = 0; !failed && names && i < PyTuple_Size(names); i++)
        failed = PyDict_SetItem(named, PyTuple_GetItem(names, i), arguments[count + i]);
    if (!failed) result = PyObject_Call(plain_functions[!sends], positional, named);
    Py_XDECREF(positional);
    Py_XDECREF(named);
    return result;
}

static PyObject *send_or_receive(PyObject *const *arguments, Py_ssize_t count,
                                 PyObject *names, int sends) {
    /* As repeat_message takes them. */
    PyObject *given[] = {PyList_GetItem(routes, !sends), NULL, NULL, no_name,
                         Py_None};
    int is_usual = count == 1 + sends;
    if (is_usual) given[1] = sends ? arguments[0] : NULL, given[2] = arguments[sends];
    for (Py_ssize_t i = names ? PyTuple_Size(names) : 0; is_usual && i--;) {
        PyObject *name = PyTuple_GetItem(names, i);
        int place = name == out_keyword && !sends ? 1
                    : name == name_keyword        ? 3
                    : name == timeout_keyword     ? 4
                                                  : 0;
        if ((is_usual = place)) given[place] = arguments[count + i];
    }
    if (is_usual && given[1] && !PyTuple_Check(given[1])) {
        PyObject *is_made = repeat_message(NULL, given, 5);
        Py_XDECREF(is_made);
        if (is_made != Py_False) return is_made ? Py_NewRef(sends ? Py_None : given[1]) : NULL;
    }
    return call_plain_function(sends, arguments, count, names);
}

static PyObject *send_function(PyObject *module, PyObject *const *arguments, Py_ssize_t count,
                               PyObject *names) {
    (void)module;
    return send_or_receive(arguments, count, names, 1);
}

static PyObject *recv_function(PyObject *module, PyObject *const *arguments, Py_ssize_t count,
                               PyObject *names) {
    (void)module;
    return send_or_receive(arguments, count, names, 0);
}

PyObject *call_directly(PyObject *module, PyObject *const *arguments, Py_ssize_t count) {
    static PyMethodDef functions[] = {
        {"send", (PyCFunction)(void (*)(void))send_function, METH_FASTCALL | METH_KEYWORDS,
         "send($module, /, x, dst, *, name='', timeout=None)\n--\n\n"
         "Passes an array to `dst`. A large one waits for its receiver."},
        {"recv", (PyCFunction)(void (*)(void))recv_function, METH_FASTCALL | METH_KEYWORDS,
         "recv($module, /, src, *, name='', out=None, timeout=None)\n--\n\n"
         "The next array of this name from `src`."},
    };
    if (count != 4) return PyErr_Format(PyExc_TypeError, "expected four arguments");
    plain_functions[0] = Py_NewRef(arguments[0]), plain_functions[1] = Py_NewRef(arguments[1]);
    routes = Py_NewRef(arguments[2]), array_type = Py_NewRef(arguments[3]);
    no_name = PyUnicode_InternFromString(""), name_keyword = PyUnicode_InternFromString("name");
    out_keyword = PyUnicode_InternFromString("out");
    timeout_keyword = PyUnicode_InternFromString("timeout");
    PyObject *home = PyErr_Occurred() ? NULL : PyObject_GetAttrString(arguments[0], "__module__");
    if (!home) return NULL;
    PyObject *made = Py_BuildValue("NN", PyCFunction_NewEx(&functions[0], module, home),
                                   PyCFunction_NewEx(&functions[1], module, home));
    Py_DECREF(home);
    return made;
}
