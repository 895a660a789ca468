/* What the files that use Python's stable C API share. They make one more module in the library.
 *
 * Taking an address and making a call through cffi costs more than a whole small message. */
#pragma once
#undef Py_LIMITED_API
#define Py_LIMITED_API 0x030B0000
#define PY_SSIZE_T_CLEAN
#include <Python.h>

/* How long a call may take before Python gets to look at signals and deadlines. */
#define FIRST_WAIT_SECONDS 0.05
#define FAST_FUNCTION(name, function)                                                              \
    {name, (PyCFunction)(void (*)(void))function, METH_FASTCALL, NULL}
#define KEYWORD_FUNCTION(name, function)                                                           \
    {name, (PyCFunction)(void (*)(void))function, METH_FASTCALL | METH_KEYWORDS, NULL}

/* The start of PyArrayObject, which is part of NumPy's stable ABI. Asking an array for its dtype
 * and its buffer would add a tenth to a small call. */
typedef struct {
    PyObject_HEAD
    char *data;
    int axes;
    Py_ssize_t *shape, *strides;
    PyObject *base, *dtype;
    int flags;
} numpy_array;

extern PyObject *array_type, *out_keyword;

/* NULL for all but a contiguous ndarray that allows the access. */
static inline const numpy_array *plain_array(PyObject *object, int is_written) {
    enum { C_CONTIGUOUS = 1, WRITEABLE = 0x400, WARNS = INT_MIN };
    const numpy_array *array = (numpy_array *)object;
    int needed = C_CONTIGUOUS | (is_written ? WRITEABLE : 0);
    if ((PyObject *)Py_TYPE(object) != array_type) return NULL;
    return (array->flags & (needed | WARNS)) == needed ? array : NULL;
}

/* Takes a call's arguments as a vectorcall does. Returns NotImplemented if it made no call. */
PyObject *repeat_collective(PyObject *shortcuts, PyObject *operation, PyObject *const *arguments,
                            Py_ssize_t count, PyObject *names);

/* Each adds its functions and types to the module, and returns -1 if that fails. */
int add_shortcuts(PyObject *module);
int add_transfers(PyObject *module);
int add_recorded_calls(PyObject *module);

/* Begins a `RecordedCall`. `label` holds the bytes of a kf_journal_text. */
PyObject *begin_recorded_call(PyObject *recorder, PyObject *label);
void end_recorded_call(PyObject *recorded, int has_failed);
