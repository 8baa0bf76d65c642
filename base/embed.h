#ifndef BASE_EMBED_H
#define BASE_EMBED_H

/* Defines `name` as the bytes of a file and a terminator. The build must list the file as a dependency. */
#define EMBED(name, path)                                                                                    \
    __asm__(".section .rodata\n.balign 16\n" #name ": .incbin \"" path "\"\n.byte 0\n.previous");            \
    extern const char name[] __attribute__((visibility("hidden")))

#endif
