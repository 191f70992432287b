#include "job.h"

#include <math.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "stream.h"

#if defined(__x86_64__)
#include <cpuid.h>
#endif

enum {
    /* Tensors are cut into pieces of this many elements, however many threads there are, and the pieces'
     * squares are added in order. So the norms do not depend on the threads. */
    PIECE = 1 << 15,
    /* The second pass follows the first after this many elements, while they are still in the cache. */
    ROUND = 1 << 18,
    /* In a tensor this short, prefetching runs in the next one. */
    SHORT = 1024,
};

typedef struct {
    int64_t row, offset;
    int64_t before; /* elements in all earlier pieces */
    double squares[2];
} Piece;

typedef struct {
    const Job *job;
    enum Pass pass;
    int both; /* the job has both layer-wise passes, so a tensor of one piece can have them in one go */
    Piece *pieces;
    int64_t count, tasks;
    atomic_int_fast64_t taken;
} Work;

/* By squaring, since libm's pow differs in the last bit between machines. */
static double power(double base, double exponent) {
    if (!(exponent >= 0 && exponent < 0x1p62 && exponent == (double)(int64_t)exponent)) return pow(base, exponent);
    double result = 1;
    for (int64_t bits = (int64_t)exponent; bits; bits >>= 1, base *= base)
        if (bits & 1) result *= base;
    return result;
}

static double trust_ratio(const Job *job, const double squares[2]) {
    const Options *o = &job->options;
    if (!o->adapt) return 1;
    double w = sqrt(squares[0]), other = sqrt(squares[1]), ratio = 1;
    if (w != 0 && other != 0)
        ratio = o->coeff * w / ((job->rule == SGD ? other + o->weight_decay * w : other) + o->trust_eps);
    if (!o->trust_clip) return ratio;
    if (job->rule == SGD) ratio = o->lr == 0 ? 1 : ratio / o->lr;
    return ratio > 1 ? 1 : ratio;
}

/* The factors at step t, for a trust ratio of 1. */
static Factors factors(const Job *job, int layerwise, double t) {
    const Options *o = &job->options;
    Factors f = {.rule = job->rule, .layout = job->layout, .shrink = 1, .decay = o->weight_decay, .eps = o->eps};
    f.lr = o->lr, f.step = (uint32_t)(int64_t)t;
    f.addends = job->addends, f.weights = job->weights, f.measures = job->squares != NULL;

    /* Multiplying is faster, and gives the same bits where the scale is a power of two. */
    int exponent;
    double scale = o->maximize ? -o->grad_scale : o->grad_scale;
    f.divide = fabs(frexp(scale, &exponent)) != 0.5 || abs(exponent) > 100;
    f.unscale = f.divide ? scale : 1 / scale;

    if (job->rule == ADAM) {
        f.keep1 = o->beta1, f.take1 = 1 - o->beta1;
        f.keep2 = o->beta2, f.take2 = 1 - o->beta2;
        f.debias1 = o->bias_correction ? 1 / (1 - power(o->beta1, t)) : 1;
        f.root_debias2 = o->bias_correction ? sqrt(1 / (1 - power(o->beta2, t))) : 1;
        if (o->decoupled && !layerwise) f.shrink = 1 - o->lr * o->weight_decay, f.decay = 0;
    } else if (job->rule == ADAGRAD) {
        if (t <= o->warmup_num_iters) f.lr *= o->warmup_lr_multiplier;
        f.lr /= 1 + (t - 1) * o->lr_decay;
    } else {
        f.keep1 = o->momentum, f.take1 = t == 1 || o->momentum == 0 ? 1 : 1 - o->dampening;
        f.nesterov = o->nesterov;
        f.ratio = 1;
        if (layerwise && o->lr_in_momentum) f.ratio = o->lr, f.lr = 1;
    }
    f.decays = f.decay != 0;
    return f;
}

/* The hardware's own prefetching stops at every page, and cannot foresee the jump to the next tensor. */
static Span span_of(const Job *job, const Piece *piece, const Piece *next) {
    Span span = job->rows[piece->row].span;
    const Span *jump = next && span.size <= SHORT ? &job->rows[next->row].span : NULL;
    span.offset = piece->offset, span.origin += (uint32_t)piece->offset;
    for (int k = 0; k < COLUMNS - FIRST; k++)
        if (span.scales[k]) span.scales[k] += piece->offset / GROUP;
    span.size = span.size - piece->offset < PIECE ? span.size - piece->offset : PIECE;
    for (int c = 0; c < COLUMNS; c++) {
        if (!span.column[c]) continue;
        int bytes = stored_bytes(job->layout, c);
        span.column[c] += piece->offset * bytes;
        span.ahead[c] = jump ? (uintptr_t)jump->column[c] : (uintptr_t)span.column[c] + AHEAD * bytes;
    }
    return span;
}

static void adapt(const Job *job, Factors f, const Span *span, const double squares[2]) {
    double unused[2];
    *(job->rule == SGD ? &f.ratio : &f.lr) *= trust_ratio(job, squares);
    job->run_span(ADAPT, &f, span, unused);
}

/* The loop writes one copy itself if it can, since those writes then overlap with its reads. */
static char *inner_copy(const Job *job, const Row *row, const Span *span) {
    if (!job->copies || span->size % BLOCK || has_narrow_weights(job->layout)) return NULL;
    int bytes = stored_bytes(job->layout, PARAM);
    char *to = row->copies[0] + span->offset * bytes;
    return can_stream(to, span->size * bytes) ? to : NULL;
}

/* The other copies, while the span's new weights are still in the cache. */
static void hand_out(const Job *job, const Row *row, const Span *span) {
    int bytes = stored_bytes(job->layout, PARAM);
    for (int k = span->copy != NULL; k < job->copies; k++) {
        char *to = row->copies[k] + span->offset * bytes;
        if (can_stream(to, span->size * bytes)) stream(to, span->column[PARAM], span->size * bytes);
        else memcpy(to, span->column[PARAM], span->size * bytes);
    }
}

/* A task is the pieces that start within one stretch of PIECE elements, so small tensors go in bulk. */
static int64_t first_piece(const Work *work, int64_t task) {
    int64_t low = 0, high = work->count;
    while (low < high) {
        int64_t middle = (low + high) / 2;
        if (work->pieces[middle].before < task * PIECE) low = middle + 1;
        else high = middle;
    }
    return low;
}

static void take_tasks(void *argument) {
    Work *work = argument;
    const Job *job = work->job;
    Factors f = {.layout = job->layout, .addends = job->addends, .weights = job->weights};
    float t = NAN; /* neighbours mostly share their step, and with it the factors */
    for (int64_t task; (task = atomic_fetch_add(&work->taken, 1)) < work->tasks;) {
        if (work->pass == ADAPT) task = work->tasks - 1 - task; /* what the cache holds comes first */
        for (int64_t i = first_piece(work, task), stop = first_piece(work, task + 1); i < stop; i++) {
            Piece *piece = &work->pieces[i];
            const Row *row = &job->rows[piece->row];
            if (work->pass != SUM && *row->step != t) t = *row->step, f = factors(job, work->pass != UPDATE, t);
            Span span = span_of(job, piece, i + 1 < stop ? piece + 1 : NULL);
            span.copy = inner_copy(job, row, &span);
            if (work->pass == ADAPT) adapt(job, f, &span, job->squares[piece->row]);
            else job->run_span(work->pass, &f, &span, piece->squares);
            int whole = work->both && row->span.size <= PIECE;
            if (whole) adapt(job, f, &span, piece->squares);
            if (whole || work->pass != MEASURE) hand_out(job, row, &span);
        }
    }
    if (job->copies) end_streams();
}

static void run_pass(const Job *job, enum Pass pass, int both, int64_t start, int64_t stop, Piece *pieces) {
    Work work = {.job = job, .pass = pass, .both = both, .pieces = pieces};
    int64_t before = 0;
    for (int64_t row = start; row < stop; row++) {
        int64_t size = job->rows[row].span.size;
        if (both && pass == ADAPT && size <= PIECE) continue;
        for (int64_t offset = 0; offset < size; offset += PIECE)
            pieces[work.count++] = (Piece){.row = row, .offset = offset, .before = before + offset};
        before += size;
    }
    work.tasks = (before + PIECE - 1) / PIECE;
    distopt_parallel(take_tasks, &work, work.tasks > 1 ? job->threads : 1, job->openmp);
    if (pass == ADAPT || !job->squares) return;
    for (int64_t row = start; row < stop; row++) job->squares[row][0] = job->squares[row][1] = 0;
    for (int64_t i = 0; i < work.count; i++)
        for (int k = 0; k < 2; k++) job->squares[pieces[i].row][k] += pieces[i].squares[k];
}

int distopt_run(const Job *job, int passes) {
    int64_t most = 1;
    for (int64_t row = 0; row < job->count; row++) most += (job->rows[row].span.size + PIECE - 1) / PIECE;
    Piece *pieces = malloc(most * sizeof(Piece));
    if (!pieces) return 0;
    if (passes & DO_COUNT)
        for (int64_t row = 0; row < job->count; row++) *job->rows[row].step += 1;

    int both = (passes & DO_MEASURE) && (passes & DO_ADAPT);
    int64_t limit = both ? (int64_t)ROUND * job->threads : INT64_MAX;
    for (int64_t start = 0, stop = 0; start < job->count; start = stop) {
        for (int64_t size = 0; stop < job->count && size < limit;) size += job->rows[stop++].span.size;
        for (int pass = UPDATE; pass <= SUM; pass++)
            if (passes & 1 << pass) run_pass(job, pass, both, start, stop, pieces);
    }
    free(pieces);
    return 1;
}

CodingFunction distopt_coding_for(SpanFunction spans) {
#if defined(__x86_64__)
    if (spans == distopt_avx2) return distopt_avx2_coding;
    if (spans == distopt_avx512) return distopt_avx512_coding;
#endif
    return distopt_portable_coding;
}

SpanFunction distopt_instruction_set(const char *name) {
#if defined(__x86_64__)
    unsigned a, b, c, d; /* not every compiler knows "f16c" in __builtin_cpu_supports */
    int f16c = __get_cpuid(1, &a, &b, &c, &d) && c & bit_F16C;
    int avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && f16c;
    int avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq");
    if (avx512 && !strcmp(name, "avx512")) return distopt_avx512;
    if (avx2 && !strcmp(name, "avx2")) return distopt_avx2;
#endif
    return strcmp(name, "portable") ? NULL : distopt_portable;
}
