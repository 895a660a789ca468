/* `RecordedCall`: a peer-to-peer call in the journal. The GIL keeps its recorder to one writer.
 * That costs nothing, since such calls begin and end in Python anyway. */
#include "python/objects.h"

#include "common/threads.h"
#include "engine.h"

typedef struct {
    PyObject_HEAD
    kf_recorder *recorder; /* NULL once it has ended */
    unsigned forks; /* a forked child must leave its parent's journal alone */
    PyObject *owner, *label;
    kf_recorded_call call;
} recorded_call;

static PyTypeObject *type;

/* `recorder` is a tuple of the address and its owner. */
PyObject *begin_recorded_call(PyObject *recorder, PyObject *label) {
    recorded_call *self = PyObject_New(recorded_call, type);
    if (!self) return NULL;
    self->recorder = PyLong_AsVoidPtr(PyTuple_GetItem(recorder, 0));
    self->owner = Py_NewRef(recorder), self->label = Py_NewRef(label);
    self->call = (kf_recorded_call){.label = (const void *)PyBytes_AsString(label)};
    self->forks = fork_count;
    if (self->recorder) kf_record_begin(self->recorder, &self->call);
    return (PyObject *)self;
}

void end_recorded_call(PyObject *recorded, int has_failed) {
    recorded_call *self = (recorded_call *)recorded;
    if (self->recorder && self->forks == fork_count)
        kf_record_end(self->recorder, &self->call, has_failed ? KF_STOPPED : KF_DONE);
    self->recorder = NULL;
}

static PyObject *end(PyObject *self, PyObject *has_failed) {
    end_recorded_call(self, has_failed == Py_True);
    Py_RETURN_NONE;
}

static void dealloc(PyObject *object) {
    recorded_call *self = (recorded_call *)object;
    end_recorded_call(object, 1);
    Py_DECREF(self->owner);
    Py_DECREF(self->label);
    PyObject_Free(self);
    Py_DECREF(type);
}

static PyObject *record_call(PyObject *module, PyObject *const *arguments, Py_ssize_t count) {
    (void)module;
    if (count == 2) return begin_recorded_call(arguments[0], arguments[1]);
    return PyErr_Format(PyExc_TypeError, "expected a recorder and a label");
}

int add_recorded_calls(PyObject *module) {
    static PyMethodDef methods[] = {{"end", end, METH_O, NULL}, {0}};
    static PyMethodDef functions[] = {FAST_FUNCTION("record_call", record_call), {0}};
    static PyType_Slot slots[] = {{Py_tp_dealloc, dealloc}, {Py_tp_methods, methods}, {0}};
    static PyType_Spec spec = {"kungfu.native.RecordedCall", sizeof(recorded_call), 0,
                               Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION, slots};
    type = (PyTypeObject *)PyType_FromSpec(&spec);
    return type ? PyModule_AddFunctions(module, functions) : -1;
}
