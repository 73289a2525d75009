/* Many copies between host buffers in one call, without the GIL, on several threads.
 *
 * glibc bypasses the cache only for one very large memcpy. A KV cache moves in pieces of a few
 * kilobytes, so there each line of the destination would first be read from memory, only to be
 * overwritten. Streaming stores skip that read. Elsewhere than on x86-64 this is plain memcpy:
 * ARM's server cores notice a run of whole-line stores by themselves. */
#define Py_LIMITED_API 0x030B0000
#include <Python.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdint.h>
#include <string.h>

enum {
  LINE = 64,
  PREFETCH_BYTES = 512, /* the hardware stops prefetching at the end of each 4 KiB page */
  LOOK_AHEAD_STRIDE = 16 << 10,
  MAX_THREADS = 64,
  MIN_STREAMED_PIECE = 256,
  MIN_STREAMED_TOTAL = 1 << 20, /* less than this is worth keeping in the cache */
  BYTES_PER_CLAIM = 1 << 19,
  BYTES_PER_THREAD = 4 << 20, /* what it takes to repay starting one */
};

#if defined(__x86_64__) && !defined(ASCEND_STORE_PORTABLE)
#include <immintrin.h>

__attribute__((target("avx2"))) static void stream_avx2(char *to, const char *from, size_t size) {
  for (size_t i = 0; i < size; i += LINE) {
    _mm_prefetch(from + i + PREFETCH_BYTES, _MM_HINT_T0); /* never faults, even past the end */
    __m256i low = _mm256_loadu_si256((const __m256i *)(from + i));
    __m256i high = _mm256_loadu_si256((const __m256i *)(from + i + 32));
    _mm256_stream_si256((__m256i *)(to + i), low);
    _mm256_stream_si256((__m256i *)(to + i + 32), high);
  }
}

static void stream(char *to, const char *from, size_t size) {
  if (size < MIN_STREAMED_PIECE || !__builtin_cpu_supports("avx2")) {
    memcpy(to, from, size);
    return;
  }
  size_t head = -(uintptr_t)to % LINE, body = (size - head) / LINE * LINE;
  memcpy(to, from, head);
  stream_avx2(to + head, from + head, body);
  memcpy(to + head + body, from + head + body, size - head - body);
}

/* Streaming stores are weakly ordered: no other core may be told of them before this. */
static void fence(void) { _mm_sfence(); }
#else
static void stream(char *to, const char *from, size_t size) { memcpy(to, from, size); }
static void fence(void) {}
#endif

typedef struct {
  const int64_t *to, *from, *sizes;
  size_t count, per_claim;
  int streaming;
  atomic_size_t next;
} Batch;

/* The next piece lies elsewhere, so have its page tables walked while this one is copied. */
static void look_ahead(const Batch *batch, size_t i) {
  for (int64_t at = 0; at < batch->sizes[i] && at < 4 * LOOK_AHEAD_STRIDE; at += LOOK_AHEAD_STRIDE) {
    __builtin_prefetch((const char *)(intptr_t)batch->from[i] + at);
    __builtin_prefetch((const char *)(intptr_t)batch->to[i] + at, 0, 1);
  }
}

/* Threads claim pieces as they go, so one that gets no core holds nobody up. */
static void *work(void *argument) {
  Batch *batch = argument;
  size_t i;
  while ((i = atomic_fetch_add(&batch->next, batch->per_claim)) < batch->count) {
    for (size_t stop = i + batch->per_claim; i < stop && i < batch->count; i++) {
      char *to = (char *)(intptr_t)batch->to[i];
      const char *from = (const char *)(intptr_t)batch->from[i];
      if (i + 1 < batch->count) look_ahead(batch, i + 1);
      if (batch->streaming)
        stream(to, from, batch->sizes[i]);
      else
        memcpy(to, from, batch->sizes[i]);
    }
  }
  fence();
  return NULL;
}

static void run(Batch *batch, size_t max_threads) {
  size_t total = 0, started = 0;
  for (size_t i = 0; i < batch->count; i++) total += batch->sizes[i];
  if (total == 0) return;
  batch->streaming = total >= MIN_STREAMED_TOTAL;
  batch->per_claim = 1 + BYTES_PER_CLAIM * batch->count / total;

  pthread_t helpers[MAX_THREADS];
  while (started + 1 < max_threads && started + 1 < total / BYTES_PER_THREAD &&
         started < MAX_THREADS && pthread_create(&helpers[started], NULL, work, batch) == 0)
    started++;
  work(batch);
  while (started) pthread_join(helpers[--started], NULL);
}

static PyObject *copy(PyObject *module, PyObject *args) {
  unsigned long long to, from, sizes;
  Py_ssize_t count, max_threads;
  if (!PyArg_ParseTuple(args, "KKKnn", &to, &from, &sizes, &count, &max_threads)) return NULL;
  Batch batch = {(const int64_t *)to, (const int64_t *)from, (const int64_t *)sizes, count};
  Py_BEGIN_ALLOW_THREADS
  run(&batch, max_threads);
  Py_END_ALLOW_THREADS
  Py_RETURN_NONE;
}

static PyMethodDef methods[] = {{"copy", copy, METH_VARARGS, NULL}, {NULL}};
static PyModuleDef module = {PyModuleDef_HEAD_INIT, "_native", NULL, 0, methods};

PyMODINIT_FUNC PyInit__native(void) { return PyModule_Create(&module); }
