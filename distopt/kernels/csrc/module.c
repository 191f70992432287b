/* The Python module. native.py is its only caller. */
#include "tensors.h"

static const char *const NAMES[] = {"avx512", "avx2", "portable"};
enum { SETS = sizeof NAMES / sizeof *NAMES };

/* Looked up once: asking the processor is slow in a virtual machine. */
static SpanFunction functions[SETS];

static PyObject *instruction_sets(PyObject *module, PyObject *unused) {
    PyObject *sets = PyDict_New();
    for (int i = 0; sets && i < SETS; i++) {
        if (!functions[i]) continue;
        PyObject *index = PyLong_FromLong(i);
        if (!index || PyDict_SetItemString(sets, NAMES[i], index)) Py_CLEAR(sets);
        Py_XDECREF(index);
    }
    return sets;
}

/* Whether the loops of this rule would find every column that they touch. */
static int is_complete(const Job *job, PyObject *columns[COLUMNS + 1]) {
    if (!PyList_Check(columns[PARAM]) || columns[GRAD] == Py_None || columns[COLUMNS] == Py_None) return 0;
    if (job->rule == ADAM) return columns[FIRST] != Py_None && columns[SECOND] != Py_None;
    return job->rule == SGD || (job->rule == ADAGRAD && columns[FIRST] != Py_None);
}

static PyObject *run(PyObject *module, PyObject *args, PyObject *kwargs) {
    static char *keywords[] = {
        "", "", "", "", "", "", "", "",
        "lr", "beta1", "beta2", "eps", "weight_decay", "lr_decay", "warmup_lr_multiplier", "warmup_num_iters",
        "momentum", "dampening", "grad_scale", "coeff", "trust_eps",
        "decoupled", "amsgrad", "maximize", "bias_correction", "nesterov", "adapt", "trust_clip", "lr_in_momentum",
        NULL};
    Job job = {.options.grad_scale = 1};
    Options *o = &job.options;
    Torch torch;
    PyObject *squares, *c[COLUMNS + 1];
    int set, rule, passes;
    if (!PyArg_ParseTupleAndKeywords(
            args, kwargs, "(OO!)iipii(OOOOOOO)O|$dddddddddddddpppppppp", keywords,
            &torch.reader, &PyType_Type, &torch.tensor_type, &set, &job.threads, &job.openmp, &rule, &passes,
            &c[PARAM], &c[MASTER], &c[GRAD], &c[FIRST], &c[SECOND], &c[LARGEST], &c[COLUMNS], &squares,
            &o->lr, &o->beta1, &o->beta2, &o->eps, &o->weight_decay, &o->lr_decay, &o->warmup_lr_multiplier,
            &o->warmup_num_iters, &o->momentum, &o->dampening, &o->grad_scale, &o->coeff, &o->trust_eps,
            &o->decoupled, &o->amsgrad, &o->maximize, &o->bias_correction, &o->nesterov, &o->adapt,
            &o->trust_clip, &o->lr_in_momentum))
        return NULL;
    if (set < 0 || set >= SETS || !functions[set] || job.threads < 1)
        return PyErr_Format(PyExc_ValueError, "Cannot run instruction set %d on %d threads.", set, job.threads);
    job.run_span = functions[set];
    job.rule = rule;
    if (!is_complete(&job, c)) Py_RETURN_FALSE;

    job.count = PyList_Size(c[PARAM]);
    job.rows = PyMem_Malloc(job.count * sizeof(Row));
    if (!job.rows) return PyErr_NoMemory();
    int usable = distopt_read_rows(torch, c, &job), done = 0;
    if (usable && passes & (DO_MEASURE | DO_ADAPT)) usable = distopt_read_squares(torch, squares, &job);
    if (usable) {
        Py_BEGIN_ALLOW_THREADS
        done = distopt_run(&job, passes);
        Py_END_ALLOW_THREADS
    }
    PyMem_Free(job.rows);
    return usable && !done ? PyErr_NoMemory() : PyBool_FromLong(done);
}

static PyMethodDef methods[] = {
    {"instruction_sets", instruction_sets, METH_NOARGS,
     "The instruction sets that this processor has, best first, each with its number."},
    {"run", (PyCFunction)(void (*)(void))run, METH_VARARGS | METH_KEYWORDS,
     "run(torch, instruction_set, threads, openmp, rule, passes, columns, squares, /, **options)\n\n"
     "Returns False, with nothing written, unless all tensors are dense, on the CPU and alike."},
    {NULL, NULL, 0, NULL}};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_native", .m_methods = methods};

PyMODINIT_FUNC PyInit__native(void) {
    for (int i = 0; i < SETS; i++) functions[i] = distopt_instruction_set(NAMES[i]);
    return PyModuleDef_Init(&definition);
}
