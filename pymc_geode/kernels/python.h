/* The only C that touches Python: it turns Python arguments into a kernel's parameters. */
#include <numpy/arrayobject.h>

typedef struct {
    void *at;
    Index rows, columns, depth;
} Slot;
/* `kinds` has a letter per parameter: g for a generator, f and i for float64 and int64 inputs,
 * F and I for outputs. */
typedef struct {
    int (*run)(const Slot *);
    const char *kinds;
    PyMethodDef method;
} Entry;
enum { MAX_SLOTS = 32 };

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
        if (capsule) slot->at = PyCapsule_GetPointer(capsule, "BitGenerator");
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
    Index shape[3] = {1, 1, 1};
    FOR(axis, PyArray_NDIM(array)) shape[smaller(axis, 2)] *= PyArray_DIM(array, axis);
    *slot = (Slot){PyArray_DATA(array), shape[0], shape[1], shape[2]};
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
        if (status < 0) PyErr_NoMemory();
    }
    while (filled--) Py_DECREF(held[filled]);
    return status;
}

static PyObject *call_entry(PyObject *self, PyObject *const *values, Py_ssize_t count) {
    int status = run_entry((const Entry *)PyLong_AsVoidPtr(self), values, count, 1);
    return status < 0 ? NULL : PyLong_FromLong(status);
}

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
