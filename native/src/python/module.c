/* The module, and the functions that stand in for `kf.all_reduce`, `kf.send` and their kin.
 *
 * Each repeats a known call in C, and leaves any other to the Python function that it replaces.
 * That function's frame alone would add a quarter to a small call. */
#include "python/transfer.h"

PyObject *array_type, *name_keyword, *out_keyword, *timeout_keyword, *no_name;

/* The places in `tables`. */
enum { SEND_ROUTES, RECEIVE_ROUTES, SHORTCUTS };

/* Each function has a module of its own to hold this, so that pickle still finds it by name. */
typedef struct {
    PyMethodDef definition;
    PyObject *plain, *operation, *tables, *name, *doc;
    int table;
} direct_function;

static PyObject *call_plain(PyObject *function, PyObject *const *arguments, Py_ssize_t count,
                            PyObject *names) {
    PyObject *positional = PyTuple_New(count), *named = PyDict_New(), *result = NULL;
    int failed = !positional || !named;
    for (Py_ssize_t i = 0; !failed && i < count; i++)
        PyTuple_SetItem(positional, i, Py_NewRef(arguments[i]));
    for (Py_ssize_t i = 0; !failed && names && i < PyTuple_Size(names); i++)
        failed = PyDict_SetItem(named, PyTuple_GetItem(names, i), arguments[count + i]);
    if (!failed) result = PyObject_Call(function, positional, named);
    Py_XDECREF(positional);
    Py_XDECREF(named);
    return result;
}

static PyObject *call_message(PyObject *holder, PyObject *const *arguments, Py_ssize_t count,
                              PyObject *names) {
    const direct_function *f = PyModule_GetState(holder);
    int sends = f->table == SEND_ROUTES;
    /* As repeat_message takes them. */
    PyObject *given[] = {PyList_GetItem(f->tables, f->table), NULL, NULL, no_name, Py_None};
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
    return call_plain(f->plain, arguments, count, names);
}

static PyObject *call_collective(PyObject *holder, PyObject *const *arguments, Py_ssize_t count,
                                 PyObject *names) {
    const direct_function *f = PyModule_GetState(holder);
    PyObject *shortcuts = PyList_GetItem(f->tables, SHORTCUTS);
    PyObject *result = repeat_collective(shortcuts, f->operation, arguments, count, names);
    if (result != Py_NotImplemented) return result;
    Py_DECREF(result);
    return call_plain(f->plain, arguments, count, names);
}

/* What it is given lives as long as the process. */
static PyObject *call_directly(PyObject *module, PyObject *arguments) {
    static PyModuleDef holders = {PyModuleDef_HEAD_INIT, .m_name = "kungfu",
                                  .m_size = sizeof(direct_function)};
    (void)module;
    direct_function given;
    PyObject *home, *holder;
    if (!PyArg_ParseTuple(arguments, "OUUUO!iO", &given.plain, &home, &given.name, &given.doc,
                          &PyList_Type, &given.tables, &given.table, &given.operation) ||
        !(holder = PyModule_Create(&holders)))
        return NULL;
    Py_INCREF(arguments);
    given.definition = (PyMethodDef)KEYWORD_FUNCTION(
        PyUnicode_AsUTF8AndSize(given.name, NULL),
        (given.table == SHORTCUTS ? call_collective : call_message));
    given.definition.ml_doc = PyUnicode_AsUTF8AndSize(given.doc, NULL);
    direct_function *f = PyModule_GetState(holder);
    *f = given;
    return PyErr_Occurred() ? NULL : PyCFunction_NewEx(&f->definition, holder, home);
}

static PyObject *set_array_type(PyObject *module, PyObject *type) {
    (void)module;
    array_type = Py_NewRef(type);
    Py_RETURN_NONE;
}

PyMODINIT_FUNC PyInit__direct_library(void) {
    static PyMethodDef functions[] = {
        {"call_directly", call_directly, METH_VARARGS, NULL},
        {"set_array_type", set_array_type, METH_O, NULL},
        {0},
    };
    static PyModuleDef module = {PyModuleDef_HEAD_INIT, .m_name = "_direct_library", .m_size = -1,
                                 .m_methods = functions};
    no_name = PyUnicode_InternFromString(""), name_keyword = PyUnicode_InternFromString("name");
    out_keyword = PyUnicode_InternFromString("out");
    timeout_keyword = PyUnicode_InternFromString("timeout");
    PyObject *made = PyErr_Occurred() ? NULL : PyModule_Create(&module);
    if (made && (add_shortcuts(made) || add_transfers(made) || add_recorded_calls(made)))
        Py_CLEAR(made);
    return made;
}
