/* Many copies between host buffers in one call, without the GIL, on several threads.
 *
 * glibc bypasses the cache only for one very large memcpy. A KV cache moves in pieces of a few
 * kilobytes, so there each line of the destination would first be read from memory, only to be
 * overwritten. Streaming stores skip that read. Elsewhere than on x86-64 this is plain memcpy:
 * ARM's server cores notice a run of whole-line stores by themselves. */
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
  MIN_STREAMED_TOTAL = 1 << 20, /* less than this is worth keeping in the cache */
  BYTES_PER_CLAIM = 1 << 19,
  BYTES_PER_THREAD = 4 << 20, /* what it takes to repay starting one */
};

#if defined(__x86_64__) && !defined(ASCEND_STORE_PORTABLE)
#include <immintrin.h>

typedef struct {
  __m256i a, b, c, d;
} Lines;

#define AVX2 __attribute__((target("avx2"))) static inline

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

/* The loads run a step ahead. A load stalls behind a store to the same offset in another 4 KiB
 * page, and a shard's header puts the destination just one line beyond the source. */
AVX2 void stream_avx2(char *to, const char *from, size_t size, const char *soon) {
  Lines lines = load(from, soon);
  for (size_t i = sizeof lines; i < size; i += sizeof lines) {
    Lines next = load(from + i, soon + i);
    store(to + i - sizeof lines, lines);
    lines = next;
  }
  store(to + size - sizeof lines, lines);
}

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

/* Streaming stores are weakly ordered: no other core may be told of them before this. */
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

/* Copy piece i, which is that piece of that row, and start on what is to be read soon. */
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
    /* It lies elsewhere, so have its page tables walked meanwhile. */
    for (int64_t at = 0; at < batch->sizes[next] && at < 4 * LOOK_AHEAD_STRIDE;
         at += LOOK_AHEAD_STRIDE) {
      __builtin_prefetch(next_from + at);
      __builtin_prefetch(next_to + at, 0, 1);
    }
    if (size < SMALL_PIECE) soon = next_from; /* what follows it is other heads' */
  }
  if (batch->streaming)
    stream(to, from, batch->sizes[piece], soon);
  else
    memcpy(to, from, batch->sizes[piece]);
}

/* Threads claim pieces as they go, so one that gets no core holds nobody up. */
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

/* A host that has been idle may start a thread on its parent's core, and move it only once the
 * copy is over. So it is placed on another, and then left free to move. */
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
  /* A sandbox may forbid the choice. */
  return has_started || pthread_create(thread, NULL, work, batch) == 0;
}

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

#define PLACES(p) to_pointer, &p.bases, to_pointer, &p.columns, to_pointer, &p.offsets, &p.num_columns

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
