/* As much of a C library as checksum.c needs under Bochs, which boots no operating system here. */
#include <stddef.h>

int main(void);

static void send(unsigned short port, const char *text) {
    for (; *text; text++) __asm__ volatile("outb %0, %1" : : "a"(*text), "Nd"(port));
}

__attribute__((section(".text.unlikely"))) void _start(void) {
    __builtin_cpu_init();
    main();
    send(0x8900, "Shutdown");
}

int puts(const char *text) {
    send(0xe9, text);
    send(0xe9, "\n");
    return 0;
}

void *memcpy(void *to, const void *from, size_t bytes) {
    for (size_t i = 0; i < bytes; i++) ((char *)to)[i] = ((const char *)from)[i];
    return to;
}

void *memset(void *to, int byte, size_t bytes) {
    for (size_t i = 0; i < bytes; i++) ((char *)to)[i] = byte;
    return to;
}

int strcmp(const char *a, const char *b) {
    while (*a && *a == *b) a++, b++;
    return *a - *b;
}

/* One block is in use at a time. */
void *malloc(size_t bytes) { return (void *)0x800000; }
void free(void *block) {}

/* For numbers of magnitude 1 or more. */
double frexp(double x, int *exponent) {
    for (*exponent = 0; x >= 1 || x <= -1; ++*exponent) x /= 2;
    return x;
}

/* Only fractional step counts need it. */
double pow(double base, double exponent) { __builtin_trap(); }

void distopt_parallel(void (*work)(void *), void *argument, int threads, int openmp) { work(argument); }
