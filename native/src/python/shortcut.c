/* Repeats a blocking collective that Python has made before, in one step. */
#include "python/objects.h"

#include <string.h>

#include "engine/state.h"

#define MAX_AXES 8

/* The fields of a `Shortcut` tuple. */
enum { ENGINE, PROGRAM, ALLOCATE, LOCATE, WAIT, PROGRAM_OWNER };

typedef struct {
    Py_buffer buffer;
    Py_ssize_t layout[2 + MAX_AXES]; /* the dtype's identity, the number of axes, their lengths */
} array;

static PyObject *dtype_attribute;

/* Returns 0, with no error set, for an array that is strided, read-only or otherwise unusual. */
static int open_array(PyObject *object, array *a, int flags) {
    PyObject *dtype = PyObject_GetAttr(object, dtype_attribute);
    Py_XDECREF(dtype); /* the array keeps it alive */
    if (!dtype || PyObject_GetBuffer(object, &a->buffer, flags | PyBUF_ND)) {
        PyErr_Clear();
        return 0;
    }
    if (a->buffer.ndim > MAX_AXES) return 0;
    a->layout[0] = (Py_ssize_t)dtype;
    a->layout[1] = a->buffer.ndim;
    for (int axis = 0; axis < a->buffer.ndim; axis++) a->layout[2 + axis] = a->buffer.shape[axis];
    return 1;
}

/* Takes (tag, x, out). Returns their key, or None if they can have no shortcut. */
static PyObject *open_arrays(PyObject *const *arguments, array *x, array *out) {
    PyObject *tag = arguments[0], *source = arguments[1], *target = arguments[2];
    int is_separate = target != source && target != Py_None;
    if (Py_TYPE(target) != Py_TYPE(source) && is_separate) Py_RETURN_NONE;
    if (!open_array(source, x, target == source ? PyBUF_WRITABLE : 0)) Py_RETURN_NONE;
    if (is_separate && !open_array(target, out, PyBUF_WRITABLE)) Py_RETURN_NONE;
    Py_ssize_t words[1 + 2 * (2 + MAX_AXES)], count = 0;
    words[count++] = target == source;
    for (int i = 0; i < 2 + x->layout[1]; i++) words[count++] = x->layout[i];
    for (int i = 0; is_separate && i < 2 + out->layout[1]; i++) words[count++] = out->layout[i];
    PyObject *layout = PyBytes_FromStringAndSize((char *)words, count * (Py_ssize_t)sizeof *words);
    PyObject *key = layout ? PyTuple_Pack(2, tag, layout) : NULL;
    Py_XDECREF(layout);
    return key;
}

static int locate(PyObject *shortcut, const Py_buffer *buffer, int64_t *offset) {
    PyObject *function = PyTuple_GetItem(shortcut, LOCATE);
    if (function == Py_None) return 1;
    PyObject *found = PyObject_CallFunction(function, "nn", (Py_ssize_t)buffer->buf, buffer->len);
    if (found) *offset = PyLong_AsLongLong(found);
    Py_XDECREF(found);
    return found != NULL;
}

/* Python has raised, and the arrays go back to their owner whatever state it left the call in. */
static void abandon_call(kf_engine *e, kf_call *c, PyObject *shortcut) {
    PyThreadState *thread = PyEval_SaveThread();
    if (!kf_detach(e, c)) {
        kf_engine_stop(e, 0);
        while (kf_wait(e, c, FIRST_WAIT_SECONDS) == KF_PENDING) {}
    }
    int is_running = orphan_call(e, c);
    PyEval_RestoreThread(thread);
    /* Never released: the worker cannot take the GIL, and a program is small. */
    if (is_running) Py_INCREF(PyTuple_GetItem(shortcut, PROGRAM_OWNER));
}

/* Returns 1 when done, 0 if no call was made, or -1 with an error set. */
static int make_call(PyObject *shortcut, const Py_buffer *source, const Py_buffer *target) {
    kf_engine *e = PyLong_AsVoidPtr(PyTuple_GetItem(shortcut, ENGINE));
    const kf_program *program = PyLong_AsVoidPtr(PyTuple_GetItem(shortcut, PROGRAM));
    uintptr_t reads = (uintptr_t)source->buf, writes = (uintptr_t)target->buf;
    int overlaps = reads < writes + program->output_bytes && writes < reads + program->input_bytes;
    if (overlaps && !(reads == writes && program->may_run_in_place)) return 0;
    int64_t shared_input = -1, shared_output = -1;
    if (!locate(shortcut, source, &shared_input)) return -1;
    if (source == target) shared_output = shared_input;
    else if (!locate(shortcut, target, &shared_output)) return -1;
    kf_call *c = kf_call_new(program, source->buf, target->buf);
    if (!c) return 0;
    c->shared_input = shared_input;
    c->shared_output = shared_output;

    pid_t process = e->process;
    PyThreadState *thread = PyEval_SaveThread();
    int state = submit_and_wait(e, c, FIRST_WAIT_SECONDS);
    PyEval_RestoreThread(thread);
    if (state != KF_DONE) {
        PyObject *result =
            PyObject_CallFunction(PyTuple_GetItem(shortcut, WAIT), "n", (Py_ssize_t)c);
        if (!result) {
            /* A signal's handler may have forked, and a child has no worker. */
            if (getpid() == process) abandon_call(e, c, shortcut);
            return -1;
        }
        Py_DECREF(result);
    }
    kf_call_free(c);
    return 1;
}

static PyObject *run_shortcut(PyObject *shortcut, PyObject *const *arguments, array *x,
                              array *out) {
    PyObject *source = arguments[1], *target = arguments[2];
    if (target != Py_None) {
        Py_INCREF(target);
    } else {
        if (!(target = PyObject_CallNoArgs(PyTuple_GetItem(shortcut, ALLOCATE)))) return NULL;
        if (PyObject_GetBuffer(target, &out->buffer, PyBUF_WRITABLE)) {
            Py_DECREF(target);
            return NULL;
        }
    }
    int result = make_call(shortcut, &x->buffer, target == source ? &x->buffer : &out->buffer);
    if (result > 0) return target;
    Py_DECREF(target);
    return result ? NULL : Py_NewRef(Py_None);
}

static PyObject *run_or_make_key(PyObject *shortcuts, PyObject *const *arguments) {
    array x, out;
    x.buffer.obj = out.buffer.obj = NULL;
    PyObject *key = open_arrays(arguments, &x, &out), *result = key;
    if (shortcuts && key && key != Py_None) {
        /* An unhashable tag finds nothing, and the ordinary path then says what is wrong. */
        PyObject *shortcut = Py_XNewRef(PyDict_GetItem(shortcuts, key));
        result = shortcut ? run_shortcut(shortcut, arguments, &x, &out) : Py_NewRef(Py_None);
        Py_XDECREF(shortcut);
        Py_DECREF(key);
    }
    PyBuffer_Release(&x.buffer);
    PyBuffer_Release(&out.buffer);
    return result;
}

static PyObject *repeat_call(PyObject *module, PyObject *const *arguments, Py_ssize_t count) {
    (void)module;
    if (count == 4) return run_or_make_key(arguments[0], arguments + 1);
    return PyErr_Format(PyExc_TypeError, "expected shortcuts, tag, x and out");
}

static PyObject *shortcut_key(PyObject *module, PyObject *const *arguments, Py_ssize_t count) {
    (void)module;
    if (count == 3) return run_or_make_key(NULL, arguments);
    return PyErr_Format(PyExc_TypeError, "expected tag, x and out");
}

static PyMethodDef functions[] = {
    FAST_FUNCTION("repeat_call", repeat_call),
    FAST_FUNCTION("shortcut_key", shortcut_key),
    {0},
};

PyMODINIT_FUNC PyInit__direct_library(void) {
    static PyModuleDef module = {PyModuleDef_HEAD_INIT, .m_name = "_direct_library", .m_size = -1,
                                 .m_methods = functions};
    dtype_attribute = PyUnicode_InternFromString("dtype");
    PyObject *made = dtype_attribute ? PyModule_Create(&module) : NULL;
    if (made && (add_transfers(made) || add_recorded_calls(made))) Py_CLEAR(made);
    return made;
}
