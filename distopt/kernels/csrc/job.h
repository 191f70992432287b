/* One call over many tensors: from options to factors, and from tensors to spans on threads. */
#ifndef DISTOPT_JOB_H
#define DISTOPT_JOB_H

#include "span.h"

/* The fields of the options and of `Trust` in interface.py. A layer-wise job has the decay of the latter. */
typedef struct {
    double lr, beta1, beta2, eps, weight_decay, lr_decay, warmup_lr_multiplier, warmup_num_iters;
    double momentum, dampening, grad_scale, coeff, trust_eps;
    int decoupled, amsgrad, maximize, bias_correction, nesterov, adapt, trust_clip, lr_in_momentum;
} Options;

typedef struct {
    Span span;
    float *step;         /* NULL for SUM */
    char *const *copies; /* the first elements of the tensors that get the new weights too */
} Row;

typedef struct {
    SpanFunction run_span;
    int threads, openmp;
    enum Rule rule;
    Layout layout;
    Options options;
    int64_t count;
    Row *rows;
    int addends, copies;
    double weights[1 + MOST_ADDENDS];
    double (*squares)[2]; /* one pair per row, which ADAPT reads and the others write. UPDATE needs none. */
} Job;

/* The passes to run, as bits. COUNT first adds 1 to each step. */
enum { DO_UPDATE = 1 << UPDATE, DO_MEASURE = 1 << MEASURE, DO_ADAPT = 1 << ADAPT, DO_SUM = 1 << SUM, DO_COUNT = 1 << 4 };

/* Returns 0, with nothing written, if it is out of memory. */
int distopt_run(const Job *job, int passes);

/* The other half of an instruction set. */
CodingFunction distopt_coding_for(SpanFunction spans);

/* All blocks, with the instruction set that has `spans`. */
void distopt_code(const Coding *coding, SpanFunction spans, int threads, int openmp);

/* Calls `work` on up to `threads` threads at once, this one among them, and waits for them. */
void distopt_parallel(void (*work)(void *), void *argument, int threads, int openmp);

/* By name, or NULL if this processor lacks it. */
SpanFunction distopt_instruction_set(const char *name);

#endif
