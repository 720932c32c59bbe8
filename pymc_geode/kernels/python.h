/* The only C that touches Python: it turns Python arguments into a kernel's parameters. */
#include <numpy/arrayobject.h>

enum { MAX_AXES = 5, MAX_SLOTS = 96 };
/* One argument. Lengths past its last axis are 1. */
typedef struct {
    void *at;
    Index axes, shape[MAX_AXES];
} Slot;

INLINE Index depth_of(const Slot *slot) { return slot->shape[2] * slot->shape[3] * slot->shape[4]; }
#define AS_ARRAY(Array, item)                                                                      \
    INLINE Array as_##Array(const Slot *slot) {                                                    \
        return (Array){(item *)slot->at, slot->shape[0], slot->shape[1], depth_of(slot)};          \
    }
AS_ARRAY(Reals, double)
AS_ARRAY(RealsOut, double)
AS_ARRAY(Ints, Index)
AS_ARRAY(IntsOut, Index)
INLINE double as_double(const Slot *slot) { return *(double *)slot->at; }
INLINE Index as_Index(const Slot *slot) { return *(Index *)slot->at; }
INLINE Random as_Random(const Slot *slot) { return (Random)slot->at; }

/* The checks that declarations stand for. Each is true if it passes. */
static int has_axes(const Slot *slot, const char *name, Index axes, const char *shape) {
    if (slot->axes == axes) return 1;
    if (!axes) return !refuse("`%s` must be a single number.", name);
    return !refuse("`%s` has %d axes, but must have shape %s.", name, (int)slot->axes, shape);
}

static int has_length(const Slot *slot, const char *name, int axis, long long n, const char *shape) {
    return slot->shape[axis] == n ||
           !refuse("`%s` has length %lld on axis %d, but needs %lld: its shape must be %s.", name,
                   (long long)slot->shape[axis], axis, n, shape);
}

static int not_empty(Index size, const char *name) {
    return size >= 0 || !refuse("`%s` is too short.", name);
}

static int lies_within(const Slot *slot, const char *name, long long first, long long end) {
    const Index *at = (const Index *)slot->at, n = slot->shape[0] * slot->shape[1] * depth_of(slot);
    FOR(i, n)
        if (at[i] < first || at[i] >= end)
            return !refuse("`%s` holds %lld, but must lie between %lld and %lld.", name,
                           (long long)at[i], first, end - 1);
    return 1;
}

static int splits(const Slot *slot, const char *name, long long total) {
    const Index *at = (const Index *)slot->at, n = slot->shape[0];
    int rises = n > 0 && at[0] == 0 && at[n - 1] == total;
    FOR(i, n - 1) rises &= at[i] <= at[i + 1];
    return rises || !refuse("`%s` must rise from 0 to %lld.", name, total);
}

/* `kinds` has a letter per parameter: g for a generator, f and i for float64 and int64 inputs,
 * F and I for outputs. */
typedef struct {
    int (*run)(const Slot *);
    const char *kinds;
    PyMethodDef method;
} Entry;

static int borrow(const char *module_name, const char *name, void *target) {
    PyObject *module = PyImport_ImportModule(module_name);
    PyObject *table = module ? PyObject_GetAttrString(module, "__pyx_capi__") : NULL;
    PyObject *capsule = table ? PyMapping_GetItemString(table, name) : NULL;
    if (capsule) *(void **)target = PyCapsule_GetPointer(capsule, PyCapsule_GetName(capsule));
    Py_XDECREF(capsule);
    Py_XDECREF(table);
    Py_XDECREF(module);
    return capsule != NULL;
}

static int borrow_lapack(void) {
    const char *blas = "scipy.linalg.cython_blas", *lapack = "scipy.linalg.cython_lapack";
    return borrow(blas, "dgemm", &scipy_dgemm) && borrow(blas, "dsyrk", &scipy_dsyrk) &&
           borrow(blas, "dtrsm", &scipy_dtrsm) && borrow(lapack, "dpotrf", &scipy_dpotrf) &&
           borrow(lapack, "dpotri", &scipy_dpotri) && borrow(lapack, "dpstrf", &scipy_dpstrf);
}

/* Fill a slot, and return the object that keeps its memory alive; NULL on an error. */
static PyObject *fill_slot(Slot *slot, char kind, PyObject *value) {
    if (kind == 'g') {
        PyObject *bits = PyObject_GetAttrString(value, "bit_generator");
        PyObject *capsule = bits ? PyObject_GetAttrString(bits, "capsule") : NULL;
        if (capsule) *slot = (Slot){PyCapsule_GetPointer(capsule, "BitGenerator")};
        Py_XDECREF(bits);
        return capsule;
    }
    int type = kind == 'f' || kind == 'F' ? NPY_FLOAT64 : NPY_INT64, output = kind < 'a';
    PyArrayObject *array = (PyArrayObject *)value;
    if (PyArray_Check(value) && PyArray_TYPE(array) == type &&
        (output ? PyArray_ISCARRAY(array) : PyArray_ISCARRAY_RO(array)))
        Py_INCREF(value);
    else if (output)
        return PyErr_Format(PyExc_TypeError,
                            "a kernel's output must be a writable, C-ordered %s array",
                            kind == 'F' ? "float64" : "int64");
    else if (!(array = (PyArrayObject *)PyArray_FROM_OTF(value, type, NPY_ARRAY_IN_ARRAY)))
        return NULL;
    *slot = (Slot){PyArray_DATA(array), PyArray_NDIM(array), {1, 1, 1, 1, 1}};
    FOR(axis, smaller(slot->axes, MAX_AXES)) slot->shape[axis] = PyArray_DIM(array, axis);
    return (PyObject *)array;
}

/* The kernel's status, or a negative number with a Python error set. */
static int run_entry(const Entry *entry, PyObject *const *values, Py_ssize_t count, int unlock) {
    if (count != (Py_ssize_t)strlen(entry->kinds)) {
        PyErr_Format(PyExc_TypeError, "%s takes %zd arguments, got %zd", entry->method.ml_name,
                     strlen(entry->kinds), count);
        return -1;
    }
    Slot slots[MAX_SLOTS];
    PyObject *held[MAX_SLOTS];
    int filled = 0, status = -1;
    while (filled < count &&
           (held[filled] = fill_slot(slots + filled, entry->kinds[filled], values[filled])))
        filled++;
    if (filled == count) {
        PyThreadState *thread = unlock ? PyEval_SaveThread() : NULL;
        status = entry->run(slots);
        if (unlock) PyEval_RestoreThread(thread);
        if (status == REFUSED)
            PyErr_SetString(PyExc_ValueError, refusal);
        else if (status < 0)
            PyErr_NoMemory();
    }
    while (filled--) Py_DECREF(held[filled]);
    return status;
}

static PyObject *call_entry(PyObject *self, PyObject *const *values, Py_ssize_t count) {
    int status = run_entry((const Entry *)PyLong_AsVoidPtr(self), values, count, 1);
    return status < 0 ? NULL : PyLong_FromLong(status);
}

/* Raises the last refusal again, for Numba, which calls a kernel without Python. */
static int refusal_run(const Slot *slots) { return REFUSED; }
static Entry refusal_entry = {
    refusal_run, "", {"refusal", (PyCFunction)(void *)call_entry, METH_FASTCALL, NULL}};

/* Add {name: (callable, address)} to a dict. */
static int export_entry(PyObject *exports, Entry *entry) {
    PyObject *self = PyLong_FromVoidPtr(entry);
    PyObject *pair = Py_BuildValue("NN", PyCFunction_New(&entry->method, self),
                                   PyLong_FromVoidPtr((void *)entry->run));
    int done = pair && PyDict_SetItemString(exports, entry->method.ml_name, pair) == 0;
    Py_XDECREF(pair);
    Py_XDECREF(self);
    return done;
}
