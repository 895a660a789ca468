/* Repeats a blocking collective that Python has made before, in one step.
 * Through cffi, a 4-byte all-reduce took 1.6 times as long as MPI's. */
#include "python/objects.h"

#include "engine/state.h"

#define MAX_AXES 8
#define MAX_OPTIONS 4

/* The fields of a `Shortcut` tuple, and of its key. */
enum { KEY, ENGINE, PROGRAM, ALLOCATE, LOCATE, WAIT, PROGRAM_OWNER };
enum { HASH, WORDS, OPTIONS };

/* What a call passes. Two with equal words and options can take the same shortcut. */
typedef struct {
    const numpy_array *x, *out;
    /* The operation's identity, whether it is in place, and each array's dtype and shape. */
    Py_ssize_t words[2 + 2 * (2 + MAX_AXES)], word_count;
    PyObject *options[2 * MAX_OPTIONS]; /* names and values */
    Py_ssize_t option_count;
    uint64_t hash;
} call_arguments;

static int add_array(call_arguments *a, const numpy_array *array) {
    if (array->axes > MAX_AXES) return 0;
    a->words[a->word_count++] = (Py_ssize_t)array->dtype;
    a->words[a->word_count++] = array->axes;
    for (int axis = 0; axis < array->axes; axis++) a->words[a->word_count++] = array->shape[axis];
    return 1;
}

static void add_to_hash(call_arguments *a, Py_ssize_t word) {
    a->hash = (a->hash ^ (a->hash >> 29) ^ (uint64_t)word) * 0x9E3779B97F4A7C15;
}

/* Returns 0, with no error set, if the call can have no shortcut. */
static int read_arguments(call_arguments *a, PyObject *operation, PyObject *const *arguments,
                          Py_ssize_t count, PyObject *names) {
    if (count != 1 || !(a->x = plain_array(arguments[0], 0))) return 0;
    a->out = NULL, a->hash = 0, a->option_count = 0;
    for (Py_ssize_t i = 0, end = names ? PyTuple_Size(names) : 0; i < end; i++) {
        PyObject *name = PyTuple_GetItem(names, i), *value = arguments[1 + i];
        if (name == out_keyword) {
            if (value != Py_None && !(a->out = plain_array(value, 1))) return 0;
            continue;
        }
        /* Of these types alone: a root given as a tensor, say, can change and hash the same. */
        int is_constant = value == Py_None || PyUnicode_CheckExact(value) ||
                          PyLong_CheckExact(value) || PyBool_Check(value);
        if (!is_constant || a->option_count == 2 * MAX_OPTIONS) return 0;
        a->options[a->option_count++] = name, a->options[a->option_count++] = value;
        add_to_hash(a, PyObject_Hash(name)), add_to_hash(a, PyObject_Hash(value));
    }
    a->words[0] = (Py_ssize_t)operation, a->words[1] = a->out == a->x, a->word_count = 2;
    if (!add_array(a, a->x) || (a->out && a->out != a->x && !add_array(a, a->out))) return 0;
    for (Py_ssize_t i = 0; i < a->word_count; i++) add_to_hash(a, a->words[i]);
    return 1;
}

/* Small enough to be an int of one digit, which is the quickest key that a dict can have. */
static PyObject *hash_of(const call_arguments *a) { return PyLong_FromLong((long)(a->hash >> 34)); }

static int matches(const call_arguments *a, PyObject *key) {
    PyObject *options = PyTuple_GetItem(key, OPTIONS);
    char *words;
    Py_ssize_t size;
    PyBytes_AsStringAndSize(PyTuple_GetItem(key, WORDS), &words, &size);
    int is_same = size == a->word_count * (Py_ssize_t)sizeof *a->words &&
                  !memcmp(words, a->words, (size_t)size) && PyTuple_Size(options) == a->option_count;
    for (Py_ssize_t i = 0; is_same && i < a->option_count; i++) {
        PyObject *known = PyTuple_GetItem(options, i), *given = a->options[i];
        is_same = Py_TYPE(known) == Py_TYPE(given) && PyObject_RichCompareBool(known, given, Py_EQ);
    }
    return is_same;
}

static int locate(PyObject *shortcut, const numpy_array *array, uint64_t bytes,
                  kf_shared_array **shared) {
    PyObject *function = PyTuple_GetItem(shortcut, LOCATE);
    if (function == Py_None || !array->base) return 1;
    PyObject *found =
        PyObject_CallFunction(function, "nn", (Py_ssize_t)array->data, (Py_ssize_t)bytes);
    if (found) *shared = PyLong_AsVoidPtr(found);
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
static int make_call(PyObject *shortcut, const numpy_array *source, const numpy_array *target) {
    kf_engine *e = PyLong_AsVoidPtr(PyTuple_GetItem(shortcut, ENGINE));
    const kf_program *program = PyLong_AsVoidPtr(PyTuple_GetItem(shortcut, PROGRAM));
    uintptr_t reads = (uintptr_t)source->data, writes = (uintptr_t)target->data;
    int overlaps = reads < writes + program->output_bytes && writes < reads + program->input_bytes;
    if (overlaps && !(reads == writes && program->may_run_in_place)) return 0;
    kf_shared_array *shared_input = NULL, *shared_output = NULL;
    if (!locate(shortcut, source, program->input_bytes, &shared_input)) return -1;
    if (source == target) shared_output = shared_input;
    else if (!locate(shortcut, target, program->output_bytes, &shared_output)) return -1;
    kf_call *c = kf_call_new(program, source->data, target->data);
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

static PyObject *run_shortcut(PyObject *shortcut, const call_arguments *a) {
    static const numpy_array no_output;
    PyObject *allocate = PyTuple_GetItem(shortcut, ALLOCATE);
    PyObject *target = allocate == Py_None ? Py_NewRef(Py_None)
                       : a->out            ? Py_NewRef((PyObject *)a->out)
                                           : PyObject_CallNoArgs(allocate);
    if (!target) return NULL;
    int result = make_call(shortcut, a->x, target == Py_None ? &no_output : (numpy_array *)target);
    if (result > 0) return target;
    Py_DECREF(target);
    return result ? NULL : Py_NewRef(Py_NotImplemented);
}

PyObject *repeat_collective(PyObject *shortcuts, PyObject *operation, PyObject *const *arguments,
                            Py_ssize_t count, PyObject *names) {
    call_arguments a;
    if (!read_arguments(&a, operation, arguments, count, names)) Py_RETURN_NOTIMPLEMENTED;
    PyObject *hash = hash_of(&a);
    PyObject *shortcut = hash ? Py_XNewRef(PyDict_GetItemWithError(shortcuts, hash)) : NULL;
    Py_XDECREF(hash);
    if (!shortcut) return PyErr_Occurred() ? NULL : Py_NewRef(Py_NotImplemented);
    int is_ours = matches(&a, PyTuple_GetItem(shortcut, KEY));
    PyObject *result = is_ours ? run_shortcut(shortcut, &a) : Py_NewRef(Py_NotImplemented);
    Py_DECREF(shortcut);
    return result;
}

static PyObject *repeat_call(PyObject *module, PyObject *const *arguments, Py_ssize_t count,
                             PyObject *names) {
    (void)module;
    if (count < 2) return PyErr_Format(PyExc_TypeError, "expected shortcuts and an operation");
    return repeat_collective(arguments[0], arguments[1], arguments + 2, count - 2, names);
}

static PyObject *shortcut_key(PyObject *module, PyObject *const *arguments, Py_ssize_t count,
                              PyObject *names) {
    (void)module;
    call_arguments a;
    if (!count || !read_arguments(&a, arguments[0], arguments + 1, count - 1, names)) Py_RETURN_NONE;
    PyObject *options = PyTuple_New(a.option_count);
    for (Py_ssize_t i = 0; options && i < a.option_count; i++)
        PyTuple_SetItem(options, i, Py_NewRef(a.options[i]));
    Py_ssize_t size = a.word_count * (Py_ssize_t)sizeof *a.words;
    return options ? Py_BuildValue("Ny#N", hash_of(&a), (char *)a.words, size, options) : NULL;
}

int add_shortcuts(PyObject *module) {
    static PyMethodDef functions[] = {
        KEYWORD_FUNCTION("repeat_call", repeat_call),
        KEYWORD_FUNCTION("shortcut_key", shortcut_key),
        {0},
    };
    return PyModule_AddFunctions(module, functions);
}
