#include "python/objects.h"
#include "exit.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static void fail_unless_failed(int status, void *unused) {
    (void)unused;
    if (status) return;
    fflush(NULL);
    _Exit(1);
}

#ifdef __GLIBC__
void kf_fail_at_exit(void) { on_exit(fail_unless_failed, NULL); }
#else /* No other C library tells a hook the status. */
static void fail(void) { fail_unless_failed(0, NULL); }
void kf_fail_at_exit(void) { atexit(fail); }
#endif

typedef PyObject *(*fast_function)(PyObject *, PyObject *const *, Py_ssize_t);
static fast_function plain_exit;

static PyObject *exit_with_instance(PyObject *module, PyObject *const *arguments, Py_ssize_t count) {
    PyObject *type, *value, *traceback;
    plain_exit(module, arguments, count);
    PyErr_Fetch(&type, &value, &traceback);
    PyErr_NormalizeException(&type, &value, &traceback);
    PyErr_Restore(type, value, traceback);
    return NULL;
}

/* The function is changed in place, since the script may already hold it. */
void kf_make_exit_raise_an_instance(uintptr_t sys_exit) {
    struct {
        PyObject_HEAD PyMethodDef *definition;
    } *function = (void *)sys_exit;
    static PyMethodDef changed;
    if (plain_exit || !Py_IS_TYPE((PyObject *)function, &PyCFunction_Type)) return;
    changed = *function->definition;
    if (changed.ml_flags != METH_FASTCALL || strcmp(changed.ml_name, "exit")) return;
    plain_exit = (fast_function)(void (*)(void))changed.ml_meth;
    changed.ml_meth = (PyCFunction)(void (*)(void))exit_with_instance;
    function->definition = &changed;
}
