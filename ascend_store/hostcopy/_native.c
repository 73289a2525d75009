/* Copies many pieces between host buffers in one call, on several threads and without the GIL.
 *
 * glibc bypasses the cache only for one very large memcpy. A KV cache moves in pieces of a few
 * kilobytes, so memcpy would read each cache line of the destination from memory, only to
 * overwrite it. Streaming (non-temporal) stores skip that read. They are used only on x86-64:
 * ARM's server cores detect a run of whole-line stores by themselves, so they use plain memcpy. */
#define Py_LIMITED_API 0x030A0000
#include <Python.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdint.h>
#include <string.h>

enum {
  LINE = 64,
  PREFETCH_BYTES = 512, /* the hardware stops prefetching at the end of each 4 KiB page */
  SMALL_PIECE = 4 << 10,
  LOOK_AHEAD_STRIDE = 16 << 10,
  MAX_THREADS = 64,
  MIN_STREAMED_PIECE = 256, /* enough for one step of `stream_avx2` */
  MIN_STREAMED_TOTAL = 1 << 20, /* a smaller copy is better left in the CPU's cache */
  BYTES_PER_CLAIM = 1 << 19, /* the work that a thread takes from the batch at a time */
  BYTES_PER_THREAD = 4 << 20, /* the least work that repays starting a thread */
};

#if defined(__x86_64__) && !defined(ASCEND_STORE_PORTABLE)
#include <immintrin.h>

typedef struct {
  __m256i a, b, c, d;
} Lines;

#define AVX2 __attribute__((target("avx2"))) static inline

/* Load two cache lines at `from`, and prefetch two at `soon`, an address that is read later. */
AVX2 Lines load(const char *from, const char *soon) {
  const __m256i *at = (const __m256i *)from;
  _mm_prefetch(soon, _MM_HINT_T0); /* never faults, even past the end */
  _mm_prefetch(soon + LINE, _MM_HINT_T0);
  return (Lines){_mm256_loadu_si256(at), _mm256_loadu_si256(at + 1), _mm256_loadu_si256(at + 2),
                 _mm256_loadu_si256(at + 3)};
}

AVX2 void store(char *to, Lines lines) {
  __m256i *at = (__m256i *)to;
  _mm256_stream_si256(at, lines.a);
  _mm256_stream_si256(at + 1, lines.b);
  _mm256_stream_si256(at + 2, lines.c);
  _mm256_stream_si256(at + 3, lines.d);
}

/* Each load is issued one step before its store, to avoid 4K aliasing: a load stalls behind a
 * store to the same offset in another 4 KiB page, and a shard's header puts the destination just
 * one cache line beyond the source. */
AVX2 void stream_avx2(char *to, const char *from, size_t size, const char *soon) {
  Lines lines = load(from, soon);
  for (size_t i = sizeof lines; i < size; i += sizeof lines) {
    Lines next = load(from + i, soon + i);
    store(to + i - sizeof lines, lines);
    lines = next;
  }
  store(to + size - sizeof lines, lines);
}

/* Copy the aligned middle of a piece with streaming stores, and its two ends with memcpy. */
static void stream(char *to, const char *from, size_t size, const char *soon) {
  if (size < MIN_STREAMED_PIECE || !__builtin_cpu_supports("avx2")) {
    memcpy(to, from, size);
    return;
  }
  size_t head = -(uintptr_t)to % LINE, body = (size - head) / sizeof(Lines) * sizeof(Lines);
  memcpy(to, from, head);
  stream_avx2(to + head, from + head, body, soon);
  memcpy(to + head + body, from + head + body, size - head - body);
}

/* Streaming stores are weakly ordered: fence them before another core reads the result. */
static void fence(void) { _mm_sfence(); }
#else
static void stream(char *to, const char *from, size_t size, const char *soon) {
  memcpy(to, from, size);
}
static void fence(void) {}
#endif

/* See `Places` in __init__.py. */
typedef struct {
  const int64_t *bases, *columns, *offsets;
  Py_ssize_t num_columns;
} Places;

/* One call's work. It has `count` pieces, numbered row by row, and `next` is the first piece that
 * no thread has claimed. */
typedef struct {
  Places to, from;
  const int64_t *sizes;
  size_t per_row, count, per_claim;
  int streaming;
  atomic_size_t next;
} Batch;

static char *address(const Places *places, size_t row, size_t piece) {
  return (char *)(intptr_t)(places->bases[row * places->num_columns + places->columns[piece]] +
                            places->offsets[piece]);
}

/* Copy the batch's piece `i`, which is number `piece` in row `row`, and prefetch a later piece. */
static void copy_piece(const Batch *batch, size_t i, size_t row, size_t piece) {
  char *to = address(&batch->to, row, piece);
  const char *from = address(&batch->from, row, piece), *soon = from + PREFETCH_BYTES;
  uint32_t size = batch->sizes[piece] < SMALL_PIECE ? batch->sizes[piece] : SMALL_PIECE;
  size_t ahead = size && size < SMALL_PIECE ? SMALL_PIECE / size : 1;
  if (i + ahead < batch->count) {
    size_t next = piece + ahead;
    for (; next >= batch->per_row; next -= batch->per_row) row++;
    const char *next_from = address(&batch->from, row, next);
    const char *next_to = address(&batch->to, row, next);
    /* The later piece is at unrelated addresses, so start its page-table walks now. */
    for (int64_t at = 0; at < batch->sizes[next] && at < 4 * LOOK_AHEAD_STRIDE;
         at += LOOK_AHEAD_STRIDE) {
      __builtin_prefetch(next_from + at);
      __builtin_prefetch(next_to + at, 0, 1);
    }
    if (size < SMALL_PIECE) soon = next_from; /* other heads' bytes follow a small piece */
  }
  if (batch->streaming)
    stream(to, from, batch->sizes[piece], soon);
  else
    memcpy(to, from, batch->sizes[piece]);
}

/* Claim and copy pieces until none is left, so a thread that gets no core delays no other. */
static void *work(void *argument) {
  Batch *batch = argument;
  size_t i;
  while ((i = atomic_fetch_add(&batch->next, batch->per_claim)) < batch->count) {
    size_t row = i / batch->per_row, piece = i % batch->per_row;
    for (size_t stop = i + batch->per_claim; i < stop && i < batch->count; i++) {
      copy_piece(batch, i, row, piece);
      if (++piece == batch->per_row) piece = 0, row++;
    }
  }
  fence();
  return NULL;
}

/* Start a helper thread on another core than the caller's, and return whether it started. After
 * an idle period, Linux may start a thread on its parent's core and migrate it only once the copy
 * is over. So the thread starts with that core excluded, and then gets the full affinity back. */
static int start_elsewhere(pthread_t *thread, Batch *batch) {
  pthread_attr_t attributes;
  cpu_set_t cores;
  if (pthread_attr_init(&attributes)) return 0;
  int has_choice = sched_getaffinity(0, sizeof cores, &cores) == 0 && CPU_COUNT(&cores) > 1;
  if (has_choice) {
    cpu_set_t others = cores;
    CPU_CLR(sched_getcpu(), &others);
    pthread_attr_setaffinity_np(&attributes, sizeof others, &others);
  }
  int has_started = pthread_create(thread, &attributes, work, batch) == 0;
  if (has_started && has_choice) pthread_setaffinity_np(*thread, sizeof cores, &cores);
  pthread_attr_destroy(&attributes);
  /* A sandbox may forbid setting the affinity, so try again without it. */
  return has_started || pthread_create(thread, NULL, work, batch) == 0;
}

/* Copy the whole batch on the calling thread, with as many helper threads as its size repays. */
static void run(Batch *batch, size_t max_threads) {
  size_t total = 0, started = 0;
  for (size_t i = 0; i < batch->per_row; i++) total += batch->sizes[i];
  if (total == 0 || batch->count == 0) return;
  total *= batch->count / batch->per_row;
  batch->streaming = total >= MIN_STREAMED_TOTAL;
  batch->per_claim = 1 + BYTES_PER_CLAIM * batch->count / total;

  pthread_t helpers[MAX_THREADS];
  while (started + 1 < max_threads && started + 1 < total / BYTES_PER_THREAD &&
         started < MAX_THREADS && start_elsewhere(&helpers[started], batch))
    started++;
  work(batch);
  while (started) pthread_join(helpers[--started], NULL);
}

static int to_pointer(PyObject *number, void **pointer) {
  *pointer = PyLong_AsVoidPtr(number);
  return !PyErr_Occurred();
}

#define PLACES(p) \
  to_pointer, &p.bases, to_pointer, &p.columns, to_pointer, &p.offsets, &p.num_columns

static PyObject *copy(PyObject *module, PyObject *args) {
  Batch batch = {0};
  Py_ssize_t num_rows, per_row, max_threads;
  if (!PyArg_ParseTuple(args, "(O&O&O&n)(O&O&O&n)O&nnn", PLACES(batch.to), PLACES(batch.from),
                        to_pointer, &batch.sizes, &num_rows, &per_row, &max_threads))
    return NULL;
  batch.per_row = per_row;
  batch.count = num_rows * per_row;
  Py_BEGIN_ALLOW_THREADS
  run(&batch, max_threads);
  Py_END_ALLOW_THREADS
  Py_RETURN_NONE;
}

static PyMethodDef methods[] = {{"copy", copy, METH_VARARGS, NULL}, {NULL}};
static PyModuleDef module = {PyModuleDef_HEAD_INIT, "_native", NULL, 0, methods};

PyMODINIT_FUNC PyInit__native(void) { return PyModule_Create(&module); }
