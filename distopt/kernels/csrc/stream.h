/* Writing past the cache, which spares reading the memory that is overwritten. */
#ifndef DISTOPT_STREAM_H
#define DISTOPT_STREAM_H

#include <stdint.h>
#include <string.h>

#if defined(__x86_64__)
#include <emmintrin.h>

enum { STREAMS = 1 };

/* Where `can_stream`. Other cores see the bytes after `end_streams`. */
static inline void stream(char *to, const char *from, int64_t size) {
#pragma GCC unroll 8
    for (int64_t done = 0; done < size; done += 16)
        _mm_stream_si128((__m128i *)(to + done), _mm_loadu_si128((const __m128i *)(from + done)));
}

static inline void end_streams(void) { _mm_sfence(); }
#else
enum { STREAMS = 0 };

static inline void stream(char *to, const char *from, int64_t size) { memcpy(to, from, size); }
static inline void end_streams(void) {}
#endif

static inline int can_stream(const char *to, int64_t size) {
    return STREAMS && (uintptr_t)to % 16 == 0 && size % 16 == 0 && size >= 4096;
}

#endif
