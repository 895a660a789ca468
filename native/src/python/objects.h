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

/* Each adds its functions and types to the module, and returns -1 if that fails. */
int add_transfers(PyObject *module);
int add_recorded_calls(PyObject *module);

/* Begins a `RecordedCall`. `label` holds the bytes of a kf_journal_text. */
PyObject *begin_recorded_call(PyObject *recorder, PyObject *label);
void end_recorded_call(PyObject *recorded, int has_failed);
