#if defined(__x86_64__)
#include <immintrin.h>

#define BYTES 32
#define TARGET __attribute__((target("avx2,fma,f16c")))
#define ENTRY distopt_avx2
#include "vectors.h"

INLINE Floats root_f32(Floats x) { return _mm256_sqrt_ps(x); }
INLINE Doubles root_f64(Doubles x) { return _mm256_sqrt_pd(x); }
INLINE Doubles plus_exact_square(Doubles sum, Doubles x) { return _mm256_fmadd_pd(x, x, sum); }

INLINE Doubles widen(Floats x, int upper_half) {
    return _mm256_cvtps_pd(upper_half ? _mm256_extractf128_ps(x, 1) : _mm256_castps256_ps128(x));
}

INLINE Words load_u16(const char *from) { return (Words)_mm256_cvtepu16_epi32(_mm_loadu_si128((const void *)from)); }

INLINE void store_u16(char *to, Words x) {
    __m128i lower = _mm256_castsi256_si128((__m256i)x), upper = _mm256_extracti128_si256((__m256i)x, 1);
    _mm_storeu_si128((void *)to, _mm_packus_epi32(lower, upper));
}

INLINE Floats load_f16(const char *from) { return _mm256_cvtph_ps(_mm_loadu_si128((const void *)from)); }

INLINE void store_f16(char *to, Floats x) {
    _mm_storeu_si128((void *)to, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

#include "loops.h"
#endif
