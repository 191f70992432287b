/* The Python module. native.py, streaming.py and blocks_native.py are its only callers. */
#include "tensors.h"

#include "stream.h"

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
static int is_complete(const Job *job, PyObject *columns[COLUMNS + 1], int passes) {
    if (passes & DO_SUM) return 0;
    if (!PyList_Check(columns[PARAM]) || columns[GRAD] == Py_None || columns[COLUMNS] == Py_None) return 0;
    if (job->rule == ADAM) return columns[FIRST] != Py_None && columns[SECOND] != Py_None;
    return job->rule == SGD || (job->rule == ADAGRAD && columns[FIRST] != Py_None);
}

/* The three lists of a fused pass come together, or not at all. */
static int count_extras(PyObject *addends, PyObject *weights, PyObject *copies, int passes, Job *job) {
    Py_ssize_t count = addends && weights && copies ? PyList_Size(addends) : -1;
    int weighted = count || passes == DO_SUM, takes_addends = passes == DO_UPDATE || passes == DO_SUM;
    if (count < 0 || count > MOST_ADDENDS || (weighted && (PyList_Size(weights) != count + 1 || !takes_addends))) {
        PyErr_Format(PyExc_ValueError, "Only a plain update takes addends: up to %d, and one more weight.",
                     MOST_ADDENDS);
        return 0;
    }
    job->addends = count, job->copies = PyList_Size(copies);
    for (int k = 0; weighted && k <= count; k++) job->weights[k] = PyFloat_AsDouble(PyList_GetItem(weights, k));
    return !PyErr_Occurred();
}

/* Their pointers lie behind the rows. */
static int read_extras(Torch torch, PyObject *columns[COLUMNS + 1], PyObject *addends, PyObject *copies, Job *job) {
    char **of_addends = (char **)(job->rows + job->count), **of_copies = of_addends + job->count * job->addends;
    for (int64_t i = 0; i < job->count; i++) {
        job->rows[i].span.addends = of_addends + i * job->addends;
        job->rows[i].copies = of_copies + i * job->copies;
    }
    return distopt_read_alike(torch, columns[GRAD], addends, of_addends) &&
           distopt_read_alike(torch, columns[PARAM], copies, of_copies);
}

/* Reads the tensors, and runs the passes if they are usable. */
static PyObject *launch(Torch torch, int set, Job *job, int passes, PyObject *c[COLUMNS + 1], PyObject *squares,
                        PyObject *addends, PyObject *weights, PyObject *copies, PyObject *origins, PyObject *scales) {
    if (set < 0 || set >= SETS || !functions[set] || job->threads < 1)
        return PyErr_Format(PyExc_ValueError, "Cannot run instruction set %d on %d threads.", set, job->threads);
    job->run_span = functions[set];
    int extras = addends || weights || copies;
    if (extras && !count_extras(addends, weights, copies, passes, job)) return NULL;

    job->count = PyList_Size(c[PARAM]);
    job->rows = PyMem_Malloc(job->count * (sizeof(Row) + (job->addends + job->copies) * sizeof(char *)));
    if (!job->rows) return PyErr_NoMemory();
    int usable = distopt_read_rows(torch, c, job), done = 0;
    if (usable && passes == DO_SUM) usable = job->layout.format == F32 || job->layout.format == F64;
    if (usable && job->layout.state) usable = distopt_read_compact(torch, origins, scales, job);
    /* Addends are not converted along with 16-bit gradients. */
    if (usable && job->addends && has_narrow_weights(job->layout)) usable = job->layout.packed;
    if (usable && extras) usable = read_extras(torch, c, addends, copies, job);
    if (usable && (squares != Py_None || passes & (DO_MEASURE | DO_ADAPT | DO_SUM)))
        usable = distopt_read_squares(torch, squares, job);
    if (usable) {
        Py_BEGIN_ALLOW_THREADS
        done = distopt_run(job, passes);
        Py_END_ALLOW_THREADS
    }
    PyMem_Free(job->rows);
    return usable && !done ? PyErr_NoMemory() : PyBool_FromLong(done);
}

/* From the addresses of its values, exact, shown, blocks and filled. */
static Coding coding_at(int format, const unsigned long long at[5]) {
    return (Coding){.format = format,
                    .values = (char *)(uintptr_t)at[0],
                    .exact = (char *)(uintptr_t)at[1],
                    .shown = (char *)(uintptr_t)at[2],
                    .blocks = (char *)(uintptr_t)at[3],
                    .filled = (const int16_t *)(uintptr_t)at[4]};
}

static PyObject *run(PyObject *module, PyObject *args, PyObject *kwargs) {
    static char *keywords[] = {
        "", "", "", "", "", "", "", "",
        "lr", "beta1", "beta2", "eps", "weight_decay", "lr_decay", "warmup_lr_multiplier", "warmup_num_iters",
        "momentum", "dampening", "grad_scale", "coeff", "trust_eps",
        "decoupled", "amsgrad", "maximize", "bias_correction", "nesterov", "adapt", "trust_clip", "lr_in_momentum",
        "addends", "weights", "copies", "state", "packed", "origins", "scales", NULL};
    Job job = {.options.grad_scale = 1};
    Options *o = &job.options;
    Torch torch;
    PyObject *squares, *c[COLUMNS + 1], *addends = NULL, *weights = NULL, *copies = NULL;
    PyObject *origins = NULL, *scales = NULL;
    int set, rule, passes, state = PLAIN;
    if (!PyArg_ParseTupleAndKeywords(
            args, kwargs, "(OO!)iipii(OOOOOOO)O|$dddddddddddddppppppppO!O!O!ipO!O!", keywords,
            &torch.reader, &PyType_Type, &torch.tensor_type, &set, &job.threads, &job.openmp, &rule, &passes,
            &c[PARAM], &c[MASTER], &c[GRAD], &c[FIRST], &c[SECOND], &c[LARGEST], &c[COLUMNS], &squares,
            &o->lr, &o->beta1, &o->beta2, &o->eps, &o->weight_decay, &o->lr_decay, &o->warmup_lr_multiplier,
            &o->warmup_num_iters, &o->momentum, &o->dampening, &o->grad_scale, &o->coeff, &o->trust_eps,
            &o->decoupled, &o->amsgrad, &o->maximize, &o->bias_correction, &o->nesterov, &o->adapt,
            &o->trust_clip, &o->lr_in_momentum,
            &PyList_Type, &addends, &PyList_Type, &weights, &PyList_Type, &copies,
            &state, &job.layout.packed, &PyList_Type, &origins, &PyList_Type, &scales))
        return NULL;
    job.rule = rule, job.layout.state = state;
    if (state < PLAIN || state > STATE_INT8 || !is_complete(&job, c, passes)) Py_RETURN_FALSE;
    return launch(torch, set, &job, passes, c, squares, addends, weights, copies, origins, scales);
}

static PyObject *add_up(PyObject *module, PyObject *args) {
    Job job = {0};
    Torch torch;
    PyObject *squares, *c[COLUMNS + 1], *addends, *weights;
    int set;
    for (int k = 0; k <= COLUMNS; k++) c[k] = Py_None;
    if (!PyArg_ParseTuple(args, "(OO!)iipO!O!O!O!O", &torch.reader, &PyType_Type, &torch.tensor_type, &set,
                          &job.threads, &job.openmp, &PyList_Type, &c[PARAM], &PyList_Type, &c[GRAD],
                          &PyList_Type, &addends, &PyList_Type, &weights, &squares))
        return NULL;
    PyObject *copies = PyList_New(0);
    PyObject *done = copies ? launch(torch, set, &job, DO_SUM, c, squares, addends, weights, copies, NULL, NULL) : NULL;
    Py_XDECREF(copies);
    return done;
}

static PyObject *stream_bytes(PyObject *module, PyObject *args) {
    enum { LINE = 64, FAR = 2048 };
    unsigned long long target, source;
    Py_ssize_t size, done = 0;
    if (!PyArg_ParseTuple(args, "KKn", &target, &source, &size)) return NULL;
    char *to = (char *)(uintptr_t)target;
    const char *from = (const char *)(uintptr_t)source;
    Py_BEGIN_ALLOW_THREADS
    if (can_stream(to, size - size % LINE)) {
        for (; done + LINE <= size; done += LINE) {
            __builtin_prefetch((const void *)(uintptr_t)(source + done + FAR));
            stream(to + done, from + done, LINE);
        }
        end_streams();
    }
    if (done < size) memcpy(to + done, from + done, size - done);
    Py_END_ALLOW_THREADS
    Py_RETURN_NONE;
}

static PyObject *code(PyObject *module, PyObject *args, PyObject *kwargs) {
    static char *keywords[] = {"", "", "", "", "", "", "", "", "exact", "shown", "blocks", "filled", NULL};
    unsigned long long at[5] = {0};
    long long count;
    int set, threads, openmp, task, format;
    PyObject *listed;
    if (!PyArg_ParseTupleAndKeywords(args, kwargs, "iipiiLKO!|$KKKK", keywords, &set, &threads, &openmp, &task, &format,
                                     &count, &at[0], &PyList_Type, &listed, &at[1], &at[2], &at[3], &at[4]))
        return NULL;
    if (set < 0 || set >= SETS || !functions[set] || task < 0 || task >= TASKS)
        return PyErr_Format(PyExc_ValueError, "Cannot run task %d on instruction set %d.", task, set);
    int senders = PyList_Size(listed);
    float *factors = PyMem_Malloc(senders * sizeof(float));
    if (!factors) return PyErr_NoMemory();
    for (int k = 0; k < senders; k++) factors[k] = PyFloat_AsDouble(PyList_GetItem(listed, k));
    Coding coding = coding_at(format, at);
    coding.task = task, coding.count = count, coding.senders = senders, coding.factors = factors;
    if (!PyErr_Occurred()) {
        Py_BEGIN_ALLOW_THREADS
        distopt_code(&coding, functions[set], threads, openmp);
        Py_END_ALLOW_THREADS
    }
    PyMem_Free(factors);
    if (PyErr_Occurred()) return NULL;
    Py_RETURN_NONE;
}

static PyMethodDef methods[] = {
    {"instruction_sets", instruction_sets, METH_NOARGS,
     "The instruction sets that this processor has, best first, each with its number."},
    {"run", (PyCFunction)(void (*)(void))run, METH_VARARGS | METH_KEYWORDS,
     "run(torch, instruction_set, threads, openmp, rule, passes, columns, squares, /, **options)\n\n"
     "Returns False, with nothing written, unless all tensors are dense, on the CPU and alike."},
    {"add_up", add_up, METH_VARARGS,
     "add_up(torch, instruction_set, threads, openmp, sums, firsts, addends, weights, squares, /)\n\n"
     "Returns False, with nothing written, unless all tensors are dense, on the CPU, alike, and fp32 or fp64."},
    {"code", (PyCFunction)(void (*)(void))code, METH_VARARGS | METH_KEYWORDS,
     "code(instruction_set, threads, openmp, task, format, count, values, factors, /, **addresses)\n\n"
     "Runs a method of the codec on that many blocks."},
    {"stream", stream_bytes, METH_VARARGS, "stream(to, source, size, /)\n\nCopies bytes between two addresses."},
    {NULL, NULL, 0, NULL}};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_native", .m_methods = methods};

PyMODINIT_FUNC PyInit__native(void) {
    for (int i = 0; i < SETS; i++) functions[i] = distopt_instruction_set(NAMES[i]);
    return PyModuleDef_Init(&definition);
}
