/* A boot sector that enters 64-bit mode, switches AVX-512 on, and jumps to the program at 1 MiB. */
    .code16
    cli
    xor %ax, %ax
    mov %ax, %ds
    mov %ax, %es
    mov $2, %al             /* address line 20 */
    out %al, $0x92

    mov $0x1000, %di        /* page tables that map the first 16 MiB to themselves */
    mov $0x3000, %cx
    xor %al, %al
    rep stosb
    movl $0x2003, 0x1000
    movl $0x3003, 0x2000
    .irp page, 0, 1, 2, 3, 4, 5, 6, 7
    movl $(\page << 21 | 0x83), 0x3000 + 8 * \page
    .endr
    mov $0x1000, %eax
    mov %eax, %cr3

    mov $0x40620, %eax      /* PAE, SSE and XSAVE */
    mov %eax, %cr4
    mov $0xc0000080, %ecx   /* long mode */
    rdmsr
    or $0x100, %eax
    wrmsr
    lgdt table
    mov $0x80000033, %eax   /* paging, protection and the FPU */
    mov %eax, %cr0
    ljmp $8, $wide

    .code64
wide:
    xor %ecx, %ecx          /* the registers of x87, SSE, AVX and AVX-512 */
    xor %edx, %edx
    mov $0xe7, %eax
    xsetbv
    mov $0x1000000, %esp
    mov $0x100000, %eax
    call *%rax

segments:
    .quad 0, 0x00209a0000000000
table:
    .word 15
    .long segments
    .org 510
    .word 0xaa55
